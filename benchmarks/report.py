"""Turns the benchmark's results into Markdown tables and a chart: python report.py results.json [chart.svg]"""

import json
import sys
from pathlib import Path

CHARTED = {
    "eager": "#b8b8b8",
    "torch.compile": "#969696",
    "reduce-overhead": "#707070",
    "reduce-overhead, plain twin": "#5a5a5a",
    "AOTInductor": "#454545",
    "bare replay": "#e6a23c",
    "run": "#1f6fd0",
}


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def model_tables(models):
    def row(label, figure, form):
        cells = []
        for found in models.values():
            try:
                cells.append(format(figure(found), form))
            except (KeyError, TypeError, ValueError):  # That system did not run, or failed.
                cells.append("-")
        return [label, *cells]

    def fastest_peer(found):
        return min(time for label, time in found["us"].items() if not label.startswith("run"))

    labels = sorted(
        {label: None for found in models.values() for label in found["us"]}, key=lambda n: n.startswith("run")
    )
    rows = [
        *(row(label, lambda found, label=label: found["us"][label], ",.0f") for label in labels),
        row("run over the fastest peer", lambda found: found["us"]["run"] / fastest_peer(found), ".2f"),
        row("dynamic over static", lambda found: found["us"]["run, dynamic"] / found["us"]["run"], ".2f"),
        row("error over eager's", lambda found: found["error"]["run"] / found["error"]["eager"], ".2f"),
        row("memory over eager's", lambda found: found["memory_mib"]["static"] / found["memory_mib"]["eager"], ".2f"),
        row("seconds to compile", lambda found: found["prepare_s"]["static"], ".0f"),
        row("seconds of torch.compile", lambda found: found["prepare_s"]["reduce_overhead"], ".0f"),
    ]
    lines = [table(["", *models], rows)]
    for name, found in models.items():
        lines += [
            f"{system} failed on {name}: {why}" for system, why in found["prepare_s"].items() if isinstance(why, str)
        ]
        slowest = list(found["profile"].get("static", {}).items())[:8]
        lines.append(
            f"{name}, µs by kernel: " + ", ".join(f"{kernel} {time:.0f} ({n})" for kernel, (n, time) in slowest)
        )
        lines += [f"{name} on a long prompt, ms: {found['long_ms']}"] if "long_ms" in found else []
    return lines


def tables(results):
    latency = results["us"]
    labels = dict.fromkeys(label for row in latency.values() for label in row)
    rows = [[label, *(f"{row[label]:,.1f}" if label in row else "-" for row in latency.values())] for label in labels]
    lines = [f"Median µs on an {results['card']}", *(model_tables(results["models"]) if results["models"] else [])]
    lines += [table(["", *latency], rows)] if latency else []
    for name, systems in results["prepare_s"].items():
        lines += [f"{system} failed on {name}: {why}" for system, why in systems.items() if isinstance(why, str)]
    cold = {system: s for system, s in results["prepare_s"].get("decoder_1x16", {}).items() if isinstance(s, float)}
    for title, figures in {
        "Seconds to the decoder's first result, with empty caches": cold,
        "Seconds to compile the decoder, by layers": results.get("compile_s"),
        "Seconds from process start to first result": results.get("start_s"),
        "Dynamic over static time": {shape: a / b for shape, (a, b) in results.get("rotation_us", {}).items()},
    }.items():
        if figures:
            lines.append(f"{title}: " + ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))
    for label, (early, late) in results.get("memory_mib", {}).items():
        lines.append(f"GPU memory of decoder_8x512, {label}: {early:.0f} MiB, and in the end {late:.0f} MiB")
    return "\n\n".join(lines)


def chart(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    latency = {name: found["us"] for name, found in results["models"].items()} or results["us"]
    figure = Figure((10, 1.9 * -(-len(latency) // 3) + 0.5), layout="constrained")
    for at, (name, row) in enumerate(latency.items(), 1):
        axes, labels = figure.add_subplot(-(-len(latency) // 3), 3, at), [label for label in CHARTED if label in row]
        shown = ["kernel-lens" if label == "run" else label for label in labels]
        bars = axes.barh(shown, [row[label] for label in labels], color=[CHARTED[label] for label in labels])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=name, xticks=[], xmargin=0.25)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Median µs of one call, {results['card']}. Shorter is better.")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if Path(path).suffix == ".svg" else None)


if __name__ == "__main__":
    loaded = json.loads(Path(sys.argv[1]).read_text())
    print(tables(loaded))
    for target in sys.argv[2:]:
        chart(loaded, target)
