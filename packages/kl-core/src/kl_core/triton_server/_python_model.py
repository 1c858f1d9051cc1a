"""The model for the server's Python backend: a whole bundle, and a file that hands it to `kl_core.triton_server`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from kl_core._backend.server_model import config_string
from kl_core._errors import UsageError
from kl_core._spec.manifest import RANDOM_STATE, Manifest
from kl_core._store.bundle import Bundle
from kl_core._store.export import copy_bundle
from kl_core.triton_server import _config as config
from kl_core.triton_server._config import Port
from kl_core.triton_server._flat import flatten
from kl_core.triton_server._options import ServerOptions

BUNDLE_FOLDER = "bundle"
BACKEND_PARAMETER = "kernel_lens_backend"
TOKENIZER_FILE = "llm/tokenizer.json"

_LANGUAGE_MODEL_FILE = "llm/config.json"
_DEFAULT_SEQUENCES = 16
_MODEL = """\
from kl_core.triton_server import ServedModel


class TritonPythonModel(ServedModel):
    pass
"""
_LANGUAGE_MODEL = """\
from kl_core.triton_server import ServedLanguageModel
from kl_llm import LLM


class TritonPythonModel(ServedLanguageModel):
    generator = LLM
"""
_NO_BYTECODE = "This file keeps Python from writing here, which a server that polls would take for a new model.\n"
_TOKEN_INPUTS = (
    *(Port(name, "int64", (-1,)) for name in ("input_ids", "stop_tokens")),
    *(Port(name, "int64", ()) for name in ("max_new_tokens", "top_k", "seed")),
    *(Port(name, "float32", ()) for name in ("temperature", "top_p", "min_p")),
    *(Port(f"{name}_penalty", "float32", ()) for name in ("repetition", "presence", "frequency")),
    Port("stream", "bool", ()),
)


def is_language_model(manifest: Manifest) -> bool:
    """Whether `compile_causal_lm` made the bundle."""
    return _LANGUAGE_MODEL_FILE in manifest.files


def carried_as(dtype: str) -> str:
    """The type that a tensor has on the server. The server has no float8, so such values travel as their bytes."""
    return dtype if dtype in config.TYPES else "uint8"


def python_interface(bundle: Bundle, options: ServerOptions) -> list[str]:
    """The lines of the config that declare the model's inputs, outputs and scheduling."""
    manifest = bundle.manifest
    if options.served_from is not None:
        raise UsageError("A model for the Python backend runs from any path.", "Leave served_from out.")
    if is_language_model(manifest):
        return _language_interface(manifest, options)
    lines = config.batching(options)
    endpoints = flatten(bundle)[1].values()
    count = options.max_sequences
    if count is None and any(state.label != RANDOM_STATE for state in manifest.signature.states):
        count = _DEFAULT_SEQUENCES
    if count:
        lines += config.sequences(count, options.max_idle_s, [])
    for endpoint in endpoints:
        for role, ports in (("input", endpoint.inputs), ("output", endpoint.outputs)):
            optional = role == "input" and len(endpoints) > 1
            carried = (replace(port, dtype=carried_as(port.dtype)) for port in ports)
            batched = options.max_batch_size > 0
            lines += [config.declaration(role, port, batched=batched, optional=optional) for port in carried]
    return lines


def _language_interface(manifest: Manifest, options: ServerOptions) -> list[str]:
    if options != ServerOptions():
        raise UsageError(
            f"{manifest.name!r} is a language model, which forms its own batches.",
            "Leave out the options for a server. Its largest batch is the max_batch that it was compiled with.",
        )
    inputs = list(_TOKEN_INPUTS)
    outputs = [Port("output_ids", "int64", (-1,))]
    if TOKENIZER_FILE in manifest.files:
        inputs += [Port(name, "text", ()) for name in ("text_input", "messages", "json_schema", "template_arguments")]
        inputs += [Port("stop", "text", (-1,))]
        outputs += [Port("text_output", "text", ())]
    return [
        "max_batch_size: 0",
        "model_transaction_policy { decoupled: true }",
        *(config.declaration("input", port, optional=True) for port in inputs),
        *(config.declaration("output", port) for port in outputs),
    ]


def write_python(bundle: Bundle, backend: str | None, folder: Path) -> list[str]:
    """Fill `folder`. Gives the backend's lines of the config, which leave the server one instance for each GPU."""
    lines = ['backend: "python"']
    if backend is not None:
        bundle.built(backend)
        lines.append(f'parameters {{ key: "{BACKEND_PARAMETER}" value {{ string_value: {config_string(backend)} }} }}')
    copy_bundle(bundle, folder / "1" / BUNDLE_FOLDER)
    (folder / "1/model.py").write_text(_LANGUAGE_MODEL if is_language_model(bundle.manifest) else _MODEL)
    (folder / "1/__pycache__").write_text(_NO_BYTECODE)
    return lines
