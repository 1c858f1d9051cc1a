"""Turns the benchmark's results into Markdown tables and a chart: python report.py results.json [chart.svg]"""

import functools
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


def row_of(results, label, figure, form):
    """A row with `figure` of each model's results."""
    cells = []
    for found in results.values():
        try:
            cells.append(format(figure(found), form))
        except (KeyError, TypeError, ValueError, ZeroDivisionError):  # That system did not run, or failed.
            cells.append("-")
    return [label, *cells]


def model_tables(models):
    row = functools.partial(row_of, models)

    def fastest_peer(found):
        return min(time for label, time in found["us"].items() if not label.startswith("run"))

    labels = sorted(
        {label: None for found in models.values() for label in found["us"]}, key=lambda n: n.startswith("run")
    )
    rows = [
        *(row(label, lambda found, label=label: found["us"][label], ",.0f") for label in labels),
        row("run over the fastest peer", lambda found: found["us"]["run"] / fastest_peer(found), ".2f"),
        row("dynamic over static", lambda found: found["us"]["run, dynamic"] / found["us"]["run"], ".2f"),
        row("two archs over one", lambda found: found["us"]["run, with sm_75 too"] / found["us"]["run"], ".2f"),
        row("tensorrt over onnx", lambda found: found["us"]["run on tensorrt"] / found["us"]["run"], ".2f"),
        row("the C++ host over run", lambda found: found["cpp"]["ratio"], ".2f"),
        row("error", lambda found: found["error"]["run"], ".1e"),
        row("error over eager's", lambda found: found["error"]["run"] / found["error"]["eager"], ".2f"),
        row("the same on tensorrt", lambda f: f["tensorrt_error"]["run"] / f["tensorrt_error"]["eager"], ".2f"),
        row("memory over eager's", lambda found: found["memory_mib"]["static"] / found["memory_mib"]["eager"], ".2f"),
        row("seconds to compile", lambda found: found["prepare_s"]["static"], ".0f"),
        row("seconds of torch.compile", lambda found: found["prepare_s"]["reduce_overhead"], ".0f"),
        row("seconds of torch.compile, plain twin", lambda found: found["prepare_s"]["twin"], ".0f"),
    ]
    lines = [table(["", *models], [cells for cells in rows if set(cells[1:]) != {"-"}])]
    for name, found in models.items():
        lines += [
            f"{system} failed on {name}: {why}" for system, why in found["prepare_s"].items() if isinstance(why, str)
        ]
        lines += [f"{name}, {failure}" for failure in found.get("failures", [])]
        if slowest := list(found["profile"].get("static", {}).items())[:8]:
            kernels = ", ".join(f"{kernel[:40]} {time:.0f} ({n})" for kernel, (n, time) in slowest)
            lines.append(f"{name}, µs by kernel: {kernels}")
        lines += [f"{name} in the C++ host: {found['cpp']}"] if "cpp" in found else []
        if "other_length_us" in found:
            lines.append(f"{name}, dynamic, at the other Llama's length, µs: {found['other_length_us']}")
        lines += [f"{name} on a long prompt, ms: {found['long_ms']}"] if "long_ms" in found else []
    return lines


def llm_tables(results):
    """The times of each system, and the measures that compare them."""
    times = {(system, case): time for system, found in results.items() for case, time in found.get("times", {}).items()}
    rows = [
        [*key, f"{t['first_ms']:.1f}", f"{t['step_us']:,.0f}", f"{t['tokens_per_s']:,.0f}"] for key, t in times.items()
    ]
    lines = [table(["Generation", "", "First token, ms", "Each step, µs", "Tokens a second"], rows)]
    lines += [f"{system} failed: {found['failed']}" for system, found in results.items() if "failed" in found]
    lines += [f"{system} was not compiled" for system, found in results.items() if found.get("is_compiled") is False]
    experts, peer = (times.get((system, "batch 1, sampled")) for system in ("experts", "experts_generate"))
    if experts and peer:
        first, later = (experts[key] / peer[key] for key in ("first_ms", "step_us"))
        lines.append(f"Experts, time over that of generate: first token {first:.2f}x, each step {later:.2f}x")
    if (step := times.get(("cache_2048", "batch 1, sampled"))) is None:
        return lines
    ours = results["cache_2048"]
    share = ours["weights"] / (step["step_us"] * 1e-6) / ours["bandwidth"]
    rows = [[f"The weights' bytes a step, over {ours['bandwidth'] / 1e12:.2f} TB/s", f"{share:.0%}"]]
    for batch in (1, 8):
        case = f"batch {batch}, sampled"
        if theirs := times.get((f"generate_{batch}", case)):
            ratio = times["cache_2048", case]["tokens_per_s"] / theirs["tokens_per_s"]
            rows.append([f"Tokens a second over those of generate, at batch {batch}", f"{ratio:.2f}x"])
        if engines := times.get(("tensorrt", case)):
            ratio = times["cache_2048", case]["tokens_per_s"] / engines["tokens_per_s"]
            rows.append([f"A call's time on tensorrt over that on onnx, at batch {batch}", f"{ratio:.2f}x"])
    if long := times.get(("cache_32768", "batch 1, sampled")):
        rows.append(["A step with a cache of 32,768 over one of 2,048", f"{long['step_us'] / step['step_us']:.3f}x"])
    extra = ours["memory"] - ours["weights"] - ours["cache"]
    rows.append(["GPU memory beyond a bare context, the weights and the cache", f"{extra / 2**20:,.0f} MiB"])
    return [*lines, table(["Measure", ""], rows)]


def serving_table(results):
    row = functools.partial(row_of, results)
    rates = {f"step_us_{batch}": f"µs of a step at batch {batch}" for batch in (1, 8, 64)}
    rates["mixed_tokens_per_s"] = "tokens a second, mixed requests"
    rows = [
        row(f"{system}, {label}", lambda found, system=system, key=key: found[system][key], ",.0f")
        for key, label in rates.items()
        for system in ("ours", "vllm")
    ]
    rows += [
        row(
            "the weights' share of the bandwidth",
            lambda f: f["weights"] / f["ours"]["step_us_1"] * 1e6 / f["bandwidth"],
            ".0%",
        ),
        row("over HTTP, against in process", lambda f: f["http_tokens_per_s"] / f["ours"]["mixed_tokens_per_s"], ".2f"),
        row("ms to the first token, median", lambda found: found["first_token_ms"]["median"], ".1f"),
        row("the same, 99th percentile", lambda found: found["first_token_ms"]["p99"], ".1f"),
        row("seconds from process start to a token", lambda found: found["start_s"], ".1f"),
        row("seconds to compile", lambda found: found["compile_s"], ".0f"),
    ]
    return table(["Serving", *results], rows)


def tables(results):
    latency = results["us"]
    labels = dict.fromkeys(label for row in latency.values() for label in row)
    rows = [[label, *(f"{row[label]:,.1f}" if label in row else "-" for row in latency.values())] for label in labels]
    lines = [f"Median µs on an {results['card']}", *(model_tables(results["models"]) if results["models"] else [])]
    lines += llm_tables(results["llm"]) if results.get("llm") else []
    lines += [serving_table(results["serving"])] if results.get("serving") else []
    lines += [f"{name}: {json.dumps(found)}" for name, found in results.get("everyday", {}).items()]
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
    for at, figures in enumerate(results.get("many_shapes", []), 1):
        lines.append(f"1,200 shapes, round {at}: " + ", ".join(f"{key} {value}" for key, value in figures.items()))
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
