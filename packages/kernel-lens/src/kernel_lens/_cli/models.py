"""`compile`, `verify`, `bench`, `export` and `refit`."""

from __future__ import annotations

import collections
import dataclasses
import enum
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kernel_lens import _compile
from kernel_lens._cli.factory import call_factory
from kernel_lens._cli.output import Json, Model, print_json, print_table, progress, reporting, say, verdict
from kernel_lens._compiled import load
from kernel_lens._llm.checkpoint import compile_checkpoint, names_checkpoint
from kl_core import FORWARD, Check, LoadedModel, UsageError, format_sizes

_FACTORY = "module:function or file.py:function. It returns (module, inputs), or a dict of compile's arguments."
_SOURCE = f"A language model's folder or Hugging Face name, or a factory: {_FACTORY}"

Factory = Annotated[str, typer.Argument(metavar="FACTORY", help=_FACTORY)]
Backends = Annotated[list[str] | None, typer.Option("--backend", "-b", help="Repeat it for several.")]
OneBackend = Annotated[str | None, typer.Option("--backend", "-b", help="Which of the model's backends.")]


def compile(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)],
    name: Annotated[str | None, typer.Option(help="Its name in the cache. By default, the source's last part.")] = None,
    backend: Backends = None,
    arch: Annotated[list[str] | None, typer.Option(help="Such as sm_90. Repeat it for several.")] = None,
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Let every axis vary that can.")] = False,
    dynamic_max: Annotated[int | None, typer.Option(help="The bound of axes that have none.")] = None,
    plugin_api: Annotated[str | None, typer.Option(help="TensorRT's plugin interface: auto, v2 or v3.")] = None,
    no_validate: Annotated[bool, typer.Option("--no-validate", help="Skip the comparison with PyTorch.")] = False,
    optimize: Annotated[
        bool | None,
        typer.Option(help="Generate kernels for PyTorch's operators. By default, if the model launches any."),
    ] = None,
    liger: Annotated[bool, typer.Option("--liger", help="Apply Liger's patches to a language model.")] = False,
    dtype: Annotated[str | None, typer.Option(help="A language model's type. By default, its checkpoint's.")] = None,
    quantize: Annotated[str | None, typer.Option(help="Quantise a language model: float8, int8 or int4.")] = None,
    max_batch: Annotated[int | None, typer.Option(help="The prompts that a language model serves at once.")] = None,
    max_length: Annotated[int | None, typer.Option(help="The most tokens of a prompt with its answer.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Also export the bundle to this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Compile a language model, or the module that a function returns. Options override what it returns."""
    common = _given(
        name=name,
        backends=backend or None,
        arch=arch or None,
        plugin_api=plugin_api,
        optimize=optimize,
        validate=False if no_validate else None,
    )
    for_factories = _given(dynamic_shapes=dynamic or None, dynamic_max=dynamic_max)
    for_language_models = _given(
        liger=liger or None, dtype=dtype, quantize=quantize, max_batch=max_batch, max_length=max_length
    )
    is_language_model = names_checkpoint(source)
    with reporting(as_json), progress(f"{'Loading' if is_language_model else 'Calling'} {source}"):
        compiled: LoadedModel
        if is_language_model:
            if for_factories:
                raise UsageError(
                    "--dynamic and --dynamic-max do not apply to a language model.", "Use --max-batch and --max-length."
                )
            compiled = compile_checkpoint(source, **common, **for_language_models).model
        else:
            if for_language_models:
                option = next(iter(for_language_models)).replace("_", "-")
                raise UsageError(f"--{option} is for a language model's name or folder.", "Leave it out.")
            arguments: dict[str, Any] = {"name": source.rpartition(":")[2]} | call_factory(source)
            compiled = _compile.compile(**arguments | common | for_factories)
        path = compiled.path if out is None else compiled.export(out)
    if as_json:
        print_json({"name": compiled.name, "path": str(path), "backends": compiled.backends})
    else:
        say(f"Compiled {compiled.name!r} for {', '.join(compiled.backends)}: {path}")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def verify(
    model: Model,
    factory: Factory,
    backend: Backends = None,
    generate: Annotated[bool, typer.Option("--generate", help="Use random inputs, not the function's.")] = False,
    max_elements: Annotated[int | None, typer.Option(help="Skip shapes with a larger tensor.")] = None,
    as_json: Json = False,
) -> None:
    """Compare a compiled model with its module across its range. The exit code is 0 if they agree."""
    with reporting(as_json), progress(f"Calling {factory}"):
        compiled = load(model)
        if not generate and len(compiled.methods) > 1 and FORWARD not in compiled.methods:
            raise UsageError(
                f"{compiled.name!r} has the methods {list(compiled.methods)}, and the factory's inputs suit only one.",
                "Add --generate to compare them all on random inputs. A language model cannot be verified: it is "
                "checked when it is compiled on a GPU.",
            )
        made = call_factory(factory)
        inputs, kwargs = (None, None) if generate else (made["inputs"], made.get("kwargs"))
        result = compiled.verify(
            made["model"], inputs, kwargs=kwargs, backends=backend or None, max_elements=max_elements, check=False
        )
    if as_json:
        print_json(dataclasses.asdict(result) | {"ok": result.ok})
    else:
        good = {"agrees": True, "differs": False}
        rows = [
            (check.backend, check.where, verdict(check.status, good.get(check.status)), _brief_detail(check))
            for check in result.checks
        ]
        print_table(("Backend", "Sizes", "Result", "Detail"), rows)
    with reporting(as_json=False):
        result.require()


def _brief_detail(check: Check) -> str:
    if check.status == "differs" and check.launch is not None:
        return f"from launch {check.launch} on"
    return check.detail


def bench(
    model: Model,
    factory: Annotated[str | None, typer.Argument(metavar="[FACTORY]", help="Time this module too.")] = None,
    backend: OneBackend = None,
    method: Annotated[str | None, typer.Option(help="The method to time, if there are several.")] = None,
    size: Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A dynamic size to time at.")] = None,
    repeats: Annotated[int | None, typer.Option(help="The number of timed calls.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write the launches to this file, for Perfetto.")] = None,
    as_json: Json = False,
) -> None:
    """Time a compiled model and each of its kernels."""
    with reporting(as_json), progress(f"Loading {model!r}", animate=False):  # A spinner would disturb the timing.
        compiled = load(model)
        sizes = dict(map(_parse_size, size or ()))
        made: dict[str, Any] = {} if factory is None else call_factory(factory)
        profiler = compiled.get_profiler(
            made.get("model"), made.get("inputs"), kwargs=made.get("kwargs"), backend=backend, method=method
        )
        profile = profiler.profile(sizes, repeats)
        if trace is not None:
            profile.save_trace(trace)
    if as_json:
        print_json(profile.to_dict())
        return
    say(f"{profile.name} at {format_sizes(profile.sizes)}\n")
    runs = [(profile.backend, profile.latency_ms), ("eager", profile.eager_ms)]
    print_table(("Run", "Median ms"), [(run, f"{ms:.4g}") for run, ms in runs if ms is not None])
    say()
    counts = collections.Counter(launch.kernel for launch in profile.launches)
    totals = [(kernel, counts[kernel], f"{ms:.4g}") for kernel, ms in profile.kernels.items()]
    print_table(("Kernel", "Launches", "Total ms"), totals)
    if generated := profile.generated_launches:
        say()
        counts = collections.Counter(launch.kernel for launch in generated)
        origins = {launch.kernel: launch.origin for launch in generated}
        rows = [(kernel, origins[kernel], counts[kernel], f"{ms:.4g}") for kernel, ms in profile.generated.items()]
        print_table(("Generated kernel", "From", "Launches", "Total ms"), rows)


def _parse_size(text: str) -> tuple[str, int]:
    if (found := re.fullmatch(r"(.+)=([0-9]{1,18})", text)) is None:
        raise UsageError(f"--size {text} is not valid.", "Write it as NAME=N, such as batch=8.")
    return found[1], int(found[2])


class Format(str, enum.Enum):
    """What `export` can write."""

    bundle = "bundle"
    server = "triton-server"
    server_python = "triton-server-python"
    library = "library"


def export(
    model: Model,
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION", help="A folder, or a file for a library.")],
    format: Annotated[Format, typer.Option(help="What to write.")] = Format.bundle,
    backend: OneBackend = None,
    max_batch_size: Annotated[int | None, typer.Option(help="Let the server join requests, up to these rows.")] = None,
    max_queue_delay_us: Annotated[int | None, typer.Option(help="How long a batch waits for more.")] = None,
    check_rows_on: Annotated[
        str | None, typer.Option(help="The backend that checks that rows are independent.")
    ] = None,
    no_check_rows: Annotated[bool, typer.Option("--no-check-rows", help="Batch without checking the rows.")] = False,
    max_sequences: Annotated[int | None, typer.Option(help="Let the server keep this many states.")] = None,
    max_idle_s: Annotated[int | None, typer.Option(help="Drop a sequence that is idle for this long.")] = None,
    served_from: Annotated[Path | None, typer.Option(help="Where the server sees the repository.")] = None,
    as_json: Json = False,
) -> None:
    """Copy out the bundle, a server model or a plugin library."""
    for_servers = _given(
        max_batch_size=max_batch_size,
        max_queue_delay_us=max_queue_delay_us,
        check_rows=False if no_check_rows else check_rows_on,
        max_sequences=max_sequences,
        max_idle_s=max_idle_s,
        served_from=served_from,
    )
    sys.path.append(os.getcwd())  # To check the rows on `reference`, the kernels' source must be found.
    with reporting(as_json), progress(f"Exporting {model!r}"):
        compiled = load(model)
        if format is Format.library:
            if for_servers:
                raise UsageError("A library has no options for a server.", "Leave them out, or change --format.")
            path = compiled.export_library(destination, backend)
        else:
            path = compiled.export(destination, format.value, backend=backend, **for_servers)
    if as_json:
        print_json({"path": str(path)})
    else:
        say(f"Wrote {path}")


def refit(
    model: Model,
    weights: Annotated[Path, typer.Argument(metavar="WEIGHTS", help="A .safetensors file, or a folder of them.")],
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION", help="The folder for the new bundle.")],
    prefix: Annotated[str, typer.Option(help='Put this before each name. A language model needs "model.".')] = "",
    as_json: Json = False,
) -> None:
    """Write a copy of a bundle that has new weights. Nothing is compiled."""
    with reporting(as_json), progress(f"Loading {weights} into {model!r}"), load(model) as compiled:
        compiled.load_weights(weights, prefix=prefix)
        path = compiled.export(destination)
    if as_json:
        print_json({"path": str(path)})
    else:
        say(f"Wrote {path}")
