"""`inspect`: what a bundle holds."""

from __future__ import annotations

import enum
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kernel_lens._cli.folding import repeats
from kernel_lens._cli.output import Json, Model, format_bytes, print_json, print_table, progress, reporting, say
from kernel_lens._compiled import CompiledModel, load
from kernel_lens._kernels import Kernel
from kl_core import Manifest, UsageError, format_shape, sizes_left_out

# The header of each key, for the tables of the terminal and of the page.
_COLUMNS = {
    "tensors": {"name": "Tensor", "role": "Role", "dtype": "Type", "shape": "Shape"},
    "sizes": {"name": "Size", "low": "From", "high": "To", "example": "Example"},
    "graphs": {
        "number": "Graph",
        "method": "Method",
        "archs": "Archs",
        "inputs": "Inputs",
        "where": "Where",
        "launches": "Launches",
    },
    "reads": {"graph": "After graph", "symbol": "Size", "what": "The host reads", "origin": "At", "next": "Then graph"},
    "left_out": {"method": "Method", "name": "Size", "values": "Left out, the others as in the example"},
    "conditions": {"holds": "Condition", "origin": "Because of"},
    "launches": {
        "number": "Launch",
        "name": "Kernel",
        "origin": "At",
        "grid": "Grid",
        "variants": "Variants",
        "registers": "Registers",
        "shared_bytes": "Shared",
    },
    "generated": {
        "number": "Launch",
        "name": "Generated kernel",
        "lines": "From",
        "grid": "Grid",
        "variants": "Variants",
    },
    "params": {"name": "Parameter", "role": "Role", "type": "Type", "value": "Value or offset", "shape": "Buffer"},
    "symbols": {"name": "Size", "low": "From", "high": "To", "read_from": "Read from"},
    "variants": {
        "guard": "Variant for",
        "arch": "Arch",
        "grid": "Grid",
        "constants": "Constants",
        "registers": "Registers",
        "shared_bytes": "Shared",
    },
    "tunings": {"key": "Tuned for", "config": "Config", "latency_ms": "ms", "reference_ms": "First config"},
}


class SourceForm(str, enum.Enum):
    """The forms in which `inspect` prints a kernel."""

    triton = "triton"
    ttir = "ttir"
    ptx = "ptx"
    host = "host"


def inspect(
    model: Model,
    launch: Annotated[int | None, typer.Option(help="Show this launch in full.")] = None,
    graph: Annotated[int | None, typer.Option(help="Show this graph of a model that has several.")] = None,
    source: Annotated[SourceForm | None, typer.Option(help="Print source code. host is the generated C++.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write one page with the graph, launches and sources.")] = None,
    as_json: Json = False,
) -> None:
    """Show a compiled model's inputs, sizes and launches."""
    with reporting(as_json):
        if html is not None and (launch is not None or source is not None):
            raise UsageError("The page of --html has every launch and source.", "Leave out --launch and --source.")
        compiled = load(model)
        if graph is not None:
            if not 0 <= graph < len(compiled.graphs):
                raise UsageError(f"{compiled.name!r} has no graph {graph}.", "Leave out --graph to list them.")
            compiled = compiled.graphs[graph]
        kernel = None if launch is None else _find(compiled, launch)
        if html is not None:
            _write_page(compiled, html)
            if as_json:
                print_json({"path": str(html)})
            else:
                say(f"Wrote {html}")
        elif source is not None:
            _show_source(kernel or compiled, source, as_json)
        elif as_json:
            print_json(summary(compiled) if kernel is None else kernel.to_dict())
        elif kernel is not None:
            _print_launch(kernel.to_dict())
        else:
            _print_model(summary(compiled))


def _show_source(owner: Kernel | CompiledModel, form: SourceForm, as_json: bool) -> None:
    text = owner.get_host_source() if form is SourceForm.host else owner.get_kernel_source(form.value)
    if as_json:
        print_json({"source": text})
    else:
        sys.stdout.write(text)


def _find(compiled: CompiledModel, number: int) -> Kernel:
    for kernel in (*compiled.kernels, *compiled.generated_kernels):
        if kernel.number == number:
            return kernel
    raise UsageError(f"{compiled.name!r} has no launch {number}.", "Leave out --launch to list them.")


def _write_page(compiled: CompiledModel, file: Path) -> None:
    from kernel_lens._cli.page import render

    with progress("Reading the graph"):
        page = render(compiled, summary(compiled), _COLUMNS)
    try:
        file.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.", "Choose a file in a writable folder.") from None


def summary(compiled: CompiledModel) -> dict[str, Any]:
    """What `inspect` shows of a model, as plain data."""
    manifest = compiled.bundle.manifest
    signature = manifest.signature
    updated = {signature.graph_inputs[update.target] for update in signature.updates}
    groups = {"input": signature.inputs, "state": signature.states, "output": signature.results}
    return {
        "name": compiled.name,
        "path": str(compiled.path),
        "bytes": sum(record.size for record in manifest.files.values()),
        "backends": compiled.backends,
        "archs": list(manifest.archs),
        "producer": manifest.producer,
        "tensors": [
            {
                "name": tensor.label,
                "role": "updated input" if role == "input" and tensor in updated else role,
                "dtype": tensor.dtype,
                "shape": format_shape(tensor.shape),
            }
            for role, tensors in groups.items()
            for tensor in tensors
        ],
        "sizes": [dict(vars(size)) | {"example": signature.example[size.name]} for size in signature.domain.symbols],
        "conditions": [{"holds": str(c.holds), "origin": c.origin} for c in signature.domain.conditions],
        "graphs": _graphs(manifest) if manifest.more_graphs else [],
        "reads": _reads(manifest),
        "left_out": _left_out(manifest),
        "launches": [kernel.to_dict() for kernel in compiled.kernels],
        "generated": [kernel.to_dict() for kernel in compiled.generated_kernels],
    }


def _graphs(manifest: Manifest) -> list[dict[str, Any]]:
    return [
        {
            "number": number,
            "method": graph.method,
            "archs": list(graph.archs),
            "specialised": graph.specialised,
            "inputs": [f"{info.label} {format_shape(info.shape)}" for info in graph.signature.inputs],
            "where": [str(condition.holds) for condition in graph.signature.domain.conditions],
            "launches": len(graph.all_launches),
        }
        for number, graph in enumerate(manifest.graphs)
    ]


def _reads(manifest: Manifest) -> list[dict[str, Any]]:
    """A row for each value that the host reads, with the graphs that may run after it."""
    stages = [(number, graph.method, graph.stage) for number, graph in enumerate(manifest.graphs) if graph.stage]
    rows = []
    for number, method, stage in stages:
        followers = [
            str(other_number)
            for other_number, other_method, other_stage in stages
            if other_method == method and other_stage.follows == stage.number
        ]
        for read in stage.reads:
            rows.append({"graph": number, **vars(read), "next": followers})
    return rows


def _left_out(manifest: Manifest) -> list[dict[str, str]]:
    rows = []
    for method in manifest.methods:
        signatures = [one.signature for one in manifest.portable_graphs if one.method == method and one.is_entry]
        if not signatures:
            continue
        holes = sizes_left_out([signature.domain for signature in signatures], signatures[0].example)
        for name, values in holes.items():
            rows.append({"method": method, "name": name, "values": values})
    return rows


def _print_records(records: list[dict[str, Any]], columns: dict[str, str]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, list):
            return ", ".join(value)
        if isinstance(value, dict):
            return ", ".join(f"{key}={item}" for key, item in value.items())
        if isinstance(value, float):
            return f"{value:.4g}"
        return "" if value is None else value

    if records:
        say()
        print_table(list(columns.values()), [[cell(record[key]) for key in columns] for record in records])


def _print_model(model: dict[str, Any]) -> None:
    say(f"{model['name']}: {', '.join(model['backends'])} on {', '.join(model['archs'])}")
    say(f"{format_bytes(model['bytes'])} in {model['path']}")
    for table in ("graphs", "reads", "tensors", "sizes", "conditions", "left_out"):
        _print_records(model[table], _COLUMNS[table])
    for table in ("launches", "generated"):
        _print_records(_folded(model[table], _COLUMNS[table]), _COLUMNS[table])


def _folded(launches: list[dict[str, Any]], columns: dict[str, str]) -> list[dict[str, Any]]:
    """The rows of a table of launches. Layers that repeat have one row for each launch, with all its numbers."""
    rows = [launch | {"variants": len(launch["variants"])} for launch in launches]
    folded = []
    compared = [key for key in columns if key != "number"]
    contents = [repr([row[key] for key in compared]) for row in rows]
    for start, length, times in repeats(contents):
        for at in range(start, start + length):
            numbers = [str(row["number"]) for row in rows[at : start + length * times : length]]
            shown = numbers if times <= 3 else [*numbers[:2], f"... {numbers[-1]} ({times} times)"]
            folded.append(rows[at] | {"number": shown})
    return folded


def _print_launch(launch: dict[str, Any]) -> None:
    say(f"Launch {launch['number']}: {launch['name']} at {', '.join(launch['lines'])}")
    for table in ("params", "symbols", "variants", "tunings"):
        _print_records(launch[table], _COLUMNS[table])
