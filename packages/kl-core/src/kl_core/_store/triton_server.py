"""Writes a model repository for NVIDIA Triton Inference Server."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from kl_core._errors import BackendError, UsageError
from kl_core._log import logger
from kl_core._spec.signature import TensorInfo
from kl_core._store.bundle import GRAPH, WEIGHTS, Bundle, state_file
from kl_core._store.cache import folder_name
from kl_core._store.checksums import unreadable
from kl_core._store.export import copy_files, replacing

_LISTING = "kernel-lens-files.txt"

_TYPES = {
    "bool": "TYPE_BOOL",
    **{f"{sign}int{bits}": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "TYPE_BF16",
}


def export_repository(bundle: Bundle, repository: Path, backend: str | None) -> Path:
    """Add the model `<name>_<backend>` for each backend. Other models in `repository` stay."""
    name = bundle.manifest.name
    asked = list(bundle.manifest.backends) if backend is None else [backend]
    wanted = [each for each in asked if each in _WRITERS]
    if not wanted:
        raise BackendError(
            f"Triton Inference Server runs the backends {list(_WRITERS)}, not {asked}.",
            f"Compile {name!r} for one of them, and export that.",
        )
    if len(methods := bundle.manifest.methods) > 1:
        raise UsageError(
            f"A model of Triton Inference Server is one graph, and {name!r} has the methods {methods}.",
            "Compile each method as a model of its own, or serve the bundle from Python.",
        )
    if (stage := bundle.manifest.stage) is not None:
        raise UsageError(
            f"A model of Triton Inference Server is one graph, and {name!r} reads values on the host between several"
            + "".join(f", first at {read.origin}." for read in stage.reads[:1]),
            "Serve the bundle from Python, or size that code by an upper bound.",
        )
    signature = bundle.manifest.signature
    if bundle.manifest.more_graphs:
        needs = " and ".join(str(condition.holds) for condition in signature.domain.conditions)
        logger.warning("%r has several graphs, and the server gets only the example's, which needs %s.", name, needs)
    tensors = [
        *(_tensor("input", tensor) for tensor in signature.graph_inputs),
        *(_tensor("output", tensor) for tensor in signature.graph_outputs),
    ]
    stem = name if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII) else folder_name(name)
    with contextlib.ExitStack() as staged:  # No model takes its place until all are written.
        for each in wanted:
            places = {library: Path(library).name for library in bundle.built(each).libraries}
            places |= {state_file(index): state_file(index) for index in range(len(signature.states))}
            target = repository / f"{stem}_{each}"
            folder = staged.enter_context(replacing(bundle, target, "an exported model", _listed))
            copy_files(bundle, places, folder)
            settings = _WRITERS[each](bundle, folder)
            # The server's batching is off: it would join requests along an axis that need not be a batch.
            lines = ["max_batch_size: 0", *tensors, "instance_group { kind: KIND_GPU }", *settings]
            (folder / "config.pbtxt").write_text("\n".join(lines) + "\n")
            files = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
            (folder / _LISTING).write_text("\n".join([_LISTING, *files]) + "\n")
    return repository


def _listed(folder: Path) -> list[str]:
    try:
        return (folder / _LISTING).read_text(errors="replace").splitlines()
    except OSError as error:
        raise unreadable(folder / _LISTING, error) from None


def _quoted(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    return '"{}"'.format("".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in data))


def _tensor(role: str, tensor: TensorInfo) -> str:
    if tensor.dtype not in _TYPES:
        raise BackendError(
            f"Triton Inference Server has no type for the {role} {tensor.label!r}, which is {tensor.dtype}.",
            "Pass it as uint8 and view it as that type inside the model.",
        )
    dims = [-1 if dim.symbols else dim.integer({}) for dim in tensor.shape]
    if 0 in dims:
        raise BackendError(
            f"Triton Inference Server takes no fixed size of 0, which the {role} {tensor.label!r} has.",
            "Leave that tensor out of the model's inputs and outputs.",
        )
    return f"{role} {{ name: {_quoted(tensor.name)} data_type: {_TYPES[tensor.dtype]} dims: {dims or [1]} }}"


def _write_onnx(bundle: Bundle, folder: Path) -> list[str]:
    manifest = bundle.manifest
    # The server takes a folder named model.onnx for a graph that has its weights beside it.
    copy_files(bundle, {name: f"1/{GRAPH}/{name}" for name in (GRAPH, WEIGHTS) if name in manifest.files}, folder)
    libraries = [_quoted(Path(library).name) for library in bundle.built("onnx").libraries]
    tf32 = int(manifest.matmul_tf32 and manifest.conv_tf32)
    return [
        'backend: "onnxruntime"',
        *(f"model_operations {{ op_library_filename: {library} }}" for library in libraries),
        "optimization {",
        "  graph { level: 1 }",
        "  execution_accelerators {",
        f'    gpu_execution_accelerator {{ name: "cuda" parameters {{ key: "use_tf32" value: "{tf32}" }} }}',
        "  }",
        "}",
    ]


def _write_tensorrt(bundle: Bundle, folder: Path) -> list[str]:
    engine = next((name for name in bundle.manifest.files if re.fullmatch(r"tensorrt/.*\.engine", name)), None)
    if engine is None:
        raise BackendError(
            f"{bundle.manifest.name!r} holds no TensorRT engine, and Triton Inference Server builds none.",
            "Compile it on the server's kind of GPU with the server's TensorRT, or export with backend=\"onnx\".",
        )
    plan = Path(engine).name  # It names the TensorRT version and the GPU that the engine is for.
    copy_files(bundle, {engine: f"1/{plan}"}, folder)
    return ['backend: "tensorrt"', f"default_model_filename: {_quoted(plan)}"]


_WRITERS: dict[str, Callable[[Bundle, Path], list[str]]] = {"onnx": _write_onnx, "tensorrt": _write_tensorrt}
