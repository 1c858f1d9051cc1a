"""The export for onnxruntime-genai, which calls one graph for a prompt and for each step, and chooses the tokens."""

from __future__ import annotations

import json
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.cache import FULL
from kernel_lens._llm.generation import GenerationSettings, read_settings
from kernel_lens._llm.probe import Probe
from kernel_lens._llm.program import typical_position
from kernel_lens._llm.reader import Reader
from kernel_lens._llm.tokenizer import chat_template
from kl_core import FORWARD, GRAPH, Bundle, LoadedModel, Manifest, Method, UsageError, remove_cached, sizes_left_out

Compile = Callable[..., LoadedModel]
"""A function that compiles. It takes a module, its methods, a name for the cache, a backend and options."""

_CONFIG_FILE = "genai_config.json"
_KINDS = ("key", "value")  # onnxruntime-genai's words for the buffers `_NAMES`.
_NAMES = ("keys", "values")
# A copy of `kl_ort.DISABLED_OPTIMIZERS`, since this package may not import a backend. A test keeps the two equal.
_DISABLED_OPTIMIZERS = "ConstantFolding;MatMulAddFusion;GemmSumFusion;MatMulScaleFusion;Pad_Fusion;GatherToSliceFusion"


class _OneRow(torch.nn.Module):
    """Reads any number of tokens into a cache of one row, and gives the logits of the token after them."""

    def __init__(self, model: Any, reader: Reader) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._reader = reader
        self.cache = torch.nn.ModuleList(torch.nn.Module() for _ in reader.layout.attention_layers)
        for number, like in enumerate(reader.layout.attention):
            empty = like.new_zeros(1, like.shape[1], reader.max_length, like.shape[3])
            self.cache[number // 2].register_buffer(_NAMES[number % 2], empty)

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        reader = self._reader

        def exchange(number: int, new: torch.Tensor) -> torch.Tensor:
            whole = self.cache[number // 2].get_buffer(_NAMES[number % 2])
            whole.index_copy_(2, position_ids[0], new)
            return whole[:, :, reader.key_positions(position_ids)[0]] if reader.right_aligned else whole

        return reader.logits(self.model, input_ids, position_ids, [], exchange).float()[:, None]


def export_for_genai(model: Any, tokenizer: Any, max_length: int, compile: Compile, folder: Path) -> Path:
    """Compile a language model into the one graph that onnxruntime-genai calls.

    `folder` becomes a bundle of that one graph, with the files that onnxruntime-genai reads beside it.
    """
    architecture = Architecture(model)
    probe = Probe(model, architecture, max_length, batches=False)
    reader = probe.reader()
    layout = reader.layout
    if layout.recurrent or any(layer.mask != FULL for layer in layout.attention_layers):
        raise _refusal("it has sliding, chunked or recurrent layers, and this export is for full attention")
    if [keys.shape for keys in layout.attention[::2]] != [values.shape for values in layout.attention[1::2]]:
        raise _refusal("its keys and its values have different shapes")
    settings = read_settings(architecture.generation_config)
    if settings.default_temperature:
        _require_known_filters(settings)
    if not settings.stop_tokens:
        raise UsageError(
            "onnxruntime-genai needs a stop token, and the model's generation config has none.",
            "Set model.generation_config.eos_token_id, and export again.",
        )

    length = {1: torch.export.Dim("length", min=1, max=max_length)}
    # Kernels are tuned at the example, and most calls are steps.
    step = (probe.vocabulary // 2, typical_position(max_length))
    example = tuple(torch.tensor([[value]], device=architecture.device) for value in step)
    methods = {FORWARD: Method(example, dynamic_shapes=(length, length))}
    unique_name = f"genai-{uuid.uuid4().hex[:8]}"  # It must not replace another model in the cache.
    compiled = compile(_OneRow(model, reader), methods, unique_name, "onnx", specialises=False)
    try:
        manifest = compiled.bundle.manifest
        _require_servable(manifest)
        with tempfile.TemporaryDirectory() as name:
            staged = Path(name)
            for file in manifest.files:
                (staged / file).parent.mkdir(parents=True, exist_ok=True)
                os.symlink(compiled.bundle.file(file), staged / file)
            config = _config(manifest, settings, probe.vocabulary, max_length)
            (staged / _CONFIG_FILE).write_text(json.dumps(config, indent=1))
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
                if (template := chat_template(tokenizer)) is not None:
                    (staged / "chat_template.jinja").write_text(template, encoding="utf-8")
            return LoadedModel(Bundle.seal(staged, manifest)).export(folder)
    finally:
        compiled.close()
        remove_cached(compiled.name)


def _refusal(reason: str) -> UsageError:
    return UsageError(
        f"onnxruntime-genai cannot serve this model: {reason}.",
        'Serve it with kl_llm.load, or export it with format="triton-server-python".',
    )


def _require_known_filters(settings: GenerationSettings) -> None:
    lacking = list(settings.unapplied_filters)
    if settings.min_p:
        lacking.append(f"min_p={settings.min_p}")
    if lacking:
        raise UsageError(
            f"The model's generation config samples with {', '.join(lacking)}, which onnxruntime-genai does not apply.",
            "To generate without that, set it to None in model.generation_config, and export again.",
        )


def _require_servable(manifest: Manifest) -> None:
    signature = manifest.signature
    if len(manifest.portable_graphs) > 1 or sizes_left_out([signature.domain], signature.example):
        raise _refusal("its code depends on the number of tokens, so no one graph serves both a prompt and a step")
    for state in signature.states:
        if not state.label.startswith("cache."):
            raise _refusal(f"it keeps {state.label!r} from call to call, beside its keys and values")
    if not all(update.in_place for update in signature.updates):
        raise _refusal("its graph cannot update the cache in place")


def _config(manifest: Manifest, settings: GenerationSettings, vocabulary: int, max_length: int) -> dict[str, Any]:
    signature = manifest.signature
    _, heads, _, head_size = (size.integer({}) for size in signature.states[0].shape)
    cuda = {
        "use_tf32": "1" if manifest.tf32_switch("onnx") else "0",
        # Without generated kernels, ONNX Runtime's own operators may take sizes from the host, and it refuses to
        # capture those.
        "enable_cuda_graph": "1" if manifest.generated else "0",
    }
    decoder = {
        "filename": GRAPH,
        "num_hidden_layers": len(signature.states) // 2,
        "num_key_value_heads": heads,
        "head_size": head_size,
        "inputs": {
            "input_ids": signature.inputs[0].name,
            "position_ids": signature.inputs[1].name,
            **{f"past_{kind}_names": f"cache_%d_{name}" for kind, name in zip(_KINDS, _NAMES, strict=True)},
        },
        "outputs": {
            "logits": signature.results[0].name,
            **{f"present_{kind}_names": f"cache_%d_{name}_updated" for kind, name in zip(_KINDS, _NAMES, strict=True)},
        },
        "session_options": {
            "custom_ops_library": manifest.backends["onnx"].libraries[0],
            "graph_optimization_level": "ORT_ENABLE_EXTENDED",
            "optimization.disable_specified_optimizers": _DISABLED_OPTIMIZERS,
            "enable_mem_pattern": False,
            "provider_options": [{"cuda": cuda}],
        },
    }
    return {
        "model": {
            "type": "decoder",
            "vocab_size": vocabulary,
            "context_length": max_length,
            "eos_token_id": settings.stop_tokens,
            "pad_token_id": settings.stop_tokens[0],
            "decoder": decoder,
        },
        "search": {
            "max_length": max_length,
            "past_present_share_buffer": True,
            "do_sample": bool(settings.default_temperature),
            "temperature": settings.temperature or 1.0,
            "top_k": min(settings.top_k, vocabulary),
            "top_p": settings.top_p,
            "repetition_penalty": settings.repetition_penalty,
        },
    }
