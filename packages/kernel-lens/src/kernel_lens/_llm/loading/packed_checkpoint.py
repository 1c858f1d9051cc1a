"""Loads a quantised checkpoint with its weights still packed.

`transformers` would hand those weights to a C++ extension or to code from the Hub, or else widen them as it loads.
"""

from __future__ import annotations

import collections
import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from kernel_lens._llm.loading.files import find_file, read_json
from kernel_lens._llm.loading.packed_formats import (
    FOR_ACTIVATIONS,
    MARKS,
    PARTS,
    Reader,
    StoredLayer,
    UnknownScheme,
    reader_for,
)
from kernel_lens._llm.loading.packed_weight import StoredMatrix, UnknownLayout, keep_packed, side_by_side, stacked
from kl_core import UsageError

_REMEDY = (
    "Use a GPTQ, AWQ, float8, compressed-tensors or torchao checkpoint of the model, or the original with --quantize. "
    "If a library runs this one with PyTorch's operators or Triton kernels, load it in Python, and give it to "
    "kernel_lens.compile_causal_lm."
)
# The steps by which transformers makes one parameter of the experts' matrices, and of two projections.
_EXPERT_STEPS = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])

_Tensors = dict[str, Tensor]


def is_packed(config: Any) -> bool:
    """Whether `load_packed` is for this checkpoint. `transformers` itself keeps torchao's weights small."""
    settings = _quantisation_of(config)
    return bool(settings) and settings.get("quant_method") != "torchao"


def load_packed(source: str, config: Any, *, dtype: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and the report on its weights that `from_pretrained` gives with these `options`."""
    settings = _quantisation_of(config)
    try:
        read = reader_for(settings)
    except UnknownScheme as error:
        raise UsageError(f"{source} is quantised with {error}, which cannot be compiled.", _REMEDY) from None
    skeleton = _skeleton(config)
    tensors = _read_tensors(source)
    matrices = {}
    for target, layers in _take_quantised_layers(skeleton, tensors).items():
        try:
            matrices[target] = _matrix_for(skeleton, target, layers, read)
        except UnknownLayout as error:
            name = target.removesuffix(".weight")
            cause = f"{source} is quantised with {settings['quant_method']}, and its layer {name} {error}."
            raise UsageError(cause, _REMEDY) from None

    model_type = (config.dtype or torch.float16) if dtype == "auto" else getattr(torch, dtype)
    for target in matrices:  # These take no memory, and keep transformers from making random weights.
        tensors[target] = torch.zeros((), dtype=model_type).expand(skeleton.get_parameter(target).shape)
    load = type(skeleton).from_pretrained
    model, report = load(None, config=skeleton.config, state_dict=tensors, dtype=model_type, **options)
    for target, matrix in matrices.items():
        owner, _, name = target.rpartition(".")
        keep_packed(model.get_submodule(owner), name, matrix)
    model.config.quantization_config = settings
    return model, report


def _quantisation_of(config: Any) -> dict[str, Any]:
    text = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None) or {}


def _skeleton(config: Any) -> Any:
    """The model as it was before it was quantised, with no memory behind its weights."""
    plain = copy.deepcopy(config)
    for part in (plain, plain.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    build: Any = AutoModelForCausalLM.from_config
    with torch.device("meta"):
        return build(plain, trust_remote_code=False)


def _read_tensors(source: str) -> _Tensors:
    index = find_file(source, "model.safetensors.index.json")
    names = ["model.safetensors"] if index is None else sorted(set(read_json(index)["weight_map"].values()))
    tensors: _Tensors = {}
    for name in names:
        if (file := find_file(source, name)) is None:
            raise UsageError(f"{source} has no {name}.", "Download all of its files, with the weights as safetensors.")
        tensors |= load_file(file)
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in FOR_ACTIVATIONS}


def _take_quantised_layers(skeleton: Any, tensors: _Tensors) -> dict[str, list[list[_Tensors]]]:
    """Remove the quantised layers from `tensors`, and return them by the parameter of the model that they stand for.

    A parameter has a list for each projection that it joins, with each expert's tensors. A linear layer has one of one.
    """
    rules = get_model_conversion_mapping(skeleton)
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    found: dict[str, dict[int, list[_Tensors]]] = collections.defaultdict(dict)
    layers = {name.rpartition(".")[0] for name in tensors if name.rpartition(".")[2] in MARKS}
    for layer in sorted(layers, key=_by_numbers):
        target, projection = _place_of(f"{layer}.weight", rules)
        if target is None or target not in parameters:
            continue  # Its tensors are reported as unused, unless they are of a separate part such as a vision tower.
        own = {part: tensors.pop(f"{layer}.{part}") for part in PARTS if f"{layer}.{part}" in tensors}
        found[target].setdefault(projection, []).append(own)
        bias = tensors.get(f"{layer}.bias")
        if bias is not None and f"{target.removesuffix('.weight')}.bias" not in parameters and not bias.any():
            del tensors[f"{layer}.bias"]  # AutoGPTQ gave each layer a bias.
    return {target: [by_place[place] for place in sorted(by_place)] for target, by_place in found.items()}


def _by_numbers(name: str) -> list[Any]:
    """A key that sorts `experts.2` before `experts.10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def _place_of(name: str, rules: Sequence[Any]) -> tuple[str | None, int]:
    """The model's parameter for a checkpoint's weight, and which of that parameter's projections the weight is.

    The parameter is None if `transformers` would rearrange the weight in any other way than by joining experts.
    """
    for rule in rules:
        if not isinstance(rule, WeightConverter):
            name, _ = rule.rename_source_key(name)
    for rule in rules:
        target, pattern = rule.rename_source_key(name) if isinstance(rule, WeightConverter) else (name, None)
        if pattern is not None:
            steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
            return (target if steps in _EXPERT_STEPS else None), rule.source_patterns.index(pattern)
    return name, 0


def _matrix_for(
    skeleton: Any, target: str, projections: Sequence[Sequence[Mapping[str, Tensor]]], read: Reader
) -> StoredMatrix:
    owner = skeleton.get_submodule(target.rpartition(".")[0])
    shape = skeleton.get_parameter(target).shape
    if isinstance(owner, torch.nn.Linear):
        return read(StoredLayer(projections[0][0], *shape))
    if len(shape) != 3:
        raise UnknownLayout(f"is a {type(owner).__name__}, where only linear layers and experts are read")
    experts, outputs, inputs = shape
    if any(len(layers) != experts for layers in projections):
        raise UnknownLayout(f"does not have a quantised matrix for each of its {experts} experts")
    parts = [[read(StoredLayer(own, outputs // len(projections), inputs)) for own in layers] for layers in projections]
    return side_by_side([stacked(part) for part in parts])
