"""Reads one layer's tensors as GPTQ, AWQ, compressed-tensors and the float8 checkpoints store them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernel_lens._llm.loading.packed_weight import Packing, StoredMatrix, UnknownLayout

MARKS = ("qweight", "weight_scale", "weight_scale_inv")
"""A layer that has a tensor of one of these names is quantised."""

PARTS = (
    *MARKS,
    *("qzeros", "scales", "g_idx"),
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
)
"""The names of the tensors that make up a quantised layer's weight."""

FOR_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "input_scale_ub", "activation_scale", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale"),
)
"""The names of the tensors that serve only to round activations or the cache. Those keep the model's type."""

_BITS = (2, 4, 8)
_AWQ = Packing(4, -2, (0, 4, 1, 5, 2, 6, 3, 7))
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class UnknownScheme(Exception):
    """A `quantization_config` asks for something that cannot be read. The text continues "is quantised with ..."."""


@dataclass(frozen=True)
class StoredLayer:
    """A layer's `tensors` by the last part of their names, and its counts of outputs and inputs."""

    tensors: Mapping[str, Tensor]
    outputs: int
    inputs: int

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise UnknownLayout(f"has no {name}")
        return self.tensors[name]

    def words(self, name: str, rows: int, columns: int) -> Tensor:
        found = self[name]
        if found.dtype != torch.int32 or found.shape != (rows, columns):
            raise self.unfit(name)
        return found

    def bits(self, name: str) -> int:
        """The width of the codes in the words `name`. It may differ from layer to layer."""
        bits = 32 * self[name].numel() / (self.outputs * self.inputs)
        if bits not in _BITS:
            raise UnknownLayout(f"has {bits:.3g} bits for each weight, where 2, 4 and 8 are read")
        return int(bits)

    def unfit(self, name: str) -> UnknownLayout:
        dtype = str(self[name].dtype).removeprefix("torch.")
        return UnknownLayout(
            f"has {self.inputs} inputs and {self.outputs} outputs, which its {name} does not fit: that is "
            f"{dtype} of the shape {tuple(self[name].shape)}"
        )


Reader = Callable[[StoredLayer], StoredMatrix]


def reader_for(settings: Mapping[str, Any]) -> Reader:
    """The function that reads the layers of a checkpoint with this `quantization_config`."""
    method = settings.get("quant_method")
    if method == "gptq":
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise UnknownScheme(f"gptq in the format {'marlin' if settings.get('is_marlin_format') else layout}")
        if settings.get("rotation"):
            raise UnknownScheme("gptq with a rotation")
        return lambda layer: _read_gptq(layer, [settings.get("group_size")], zeros_are_one_less=layout == "gptq")
    if method == "awq":
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm" or settings.get("backend") == "llm-awq":
            raise UnknownScheme(f"awq in the format {'llm-awq' if layout == 'gemm' else layout}")
        return lambda layer: _read_awq(layer, [settings.get("group_size")])
    if method in ("fp8", "fbgemm_fp8"):
        rows, columns = settings.get("weight_block_size") or (None, None)
        return lambda layer: _read_scaled(layer, [rows], [columns])
    if method == "compressed-tensors":
        schemes = _compressed_schemes(settings)
        blocks = [scheme.get("block_structure") or (None, scheme.get("group_size")) for scheme in schemes]
        return lambda layer: _read_scaled(layer, [rows for rows, _ in blocks], [columns for _, columns in blocks])
    raise UnknownScheme(str(method or "bitsandbytes"))  # Its older configs name no method.


def _compressed_schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How each group of layers has its weights quantised."""
    if settings.get("transform_config"):
        raise UnknownScheme("compressed-tensors with transforms")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnknownScheme(f"compressed-tensors in the format {sparse}")
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        if (weights := group.get("weights")) is None:
            continue
        if (layout := group.get("format") or settings.get("format")) not in _COMPRESSED_FORMATS:
            raise UnknownScheme(f"compressed-tensors in the format {layout}")
        if layout == "pack-quantized" and weights.get("num_bits") not in _BITS:
            raise UnknownScheme(f"compressed-tensors in {weights.get('num_bits')} bits")
        schemes.append(weights)
    return schemes


def _read_gptq(layer: StoredLayer, group_sizes: Sequence[Any], *, zeros_are_one_less: bool) -> StoredMatrix:
    bits = layer.bits("qweight")
    codes = layer.words("qweight", layer.inputs * bits // 32, layer.outputs).T
    words = layer.words("qzeros", len(layer["scales"]), layer.outputs * bits // 32).T
    if zeros_are_one_less:
        # The ones are added to the whole word, since a zero point of 0 was stored with a borrow from its neighbour.
        words = words + sum(1 << shift for shift in range(0, 32, bits))
    zeros = _unpacked(words, Packing.in_order(bits, -2))
    groups = layer.tensors.get("g_idx")
    return _stored(layer, codes, Packing.in_order(bits, -1), layer["scales"].T, zeros, group_sizes, groups)


def _read_awq(layer: StoredLayer, group_sizes: Sequence[Any]) -> StoredMatrix:
    codes = layer.words("qweight", layer.inputs, layer.outputs // 8).T
    zeros = _unpacked(layer.words("qzeros", len(layer["scales"]), layer.outputs // 8).T, _AWQ)
    return _stored(layer, codes, _AWQ, layer["scales"].T, zeros, group_sizes)


def _read_scaled(layer: StoredLayer, block_rows: Sequence[Any], group_sizes: Sequence[Any]) -> StoredMatrix:
    """A layer with a `weight` or a `weight_packed`, and a scale for the tensor, each row, each group or each block."""
    scales = layer["weight_scale_inv" if "weight_scale_inv" in layer.tensors else "weight_scale"]
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.float()
    if scales.ndim < 2:
        scales = scales.reshape(-1, 1)
    zeros = layer.tensors.get("weight_zero_point", torch.zeros(scales.shape))
    packing = None
    if "weight_packed" in layer.tensors:
        bits = layer.bits("weight_packed")
        packing = Packing.in_order(bits, -1)
        codes = layer.words("weight_packed", layer.outputs, layer.inputs * bits // 32)
        if zeros.dtype == torch.int32:
            zeros = _unpacked(zeros, Packing.in_order(bits, -2))[: layer.outputs]
        else:
            zeros = zeros.float() + 2 ** (bits - 1)  # Packed codes are unsigned.
    else:
        codes = layer["weight"]
        if codes.itemsize != 1 or codes.shape != (layer.outputs, layer.inputs):
            raise layer.unfit("weight")
    rows = _block_size(layer.outputs, len(scales), block_rows)
    scales, zeros = (
        table.reshape(len(scales), -1).repeat_interleave(rows, 0)[: layer.outputs] for table in (scales, zeros.float())
    )
    return _stored(layer, codes, packing, scales, zeros, group_sizes, layer.tensors.get("weight_g_idx"))


def _unpacked(words: Tensor, packing: Packing) -> Tensor:
    return packing.unpack(words, packing.shifts())


def _stored(
    layer: StoredLayer,
    codes: Tensor,
    packing: Packing | None,
    scales: Tensor,
    zeros: Tensor,
    group_sizes: Sequence[Any],
    groups: Tensor | None = None,
) -> StoredMatrix:
    """The layer's matrix, once its tables are checked. `groups` has each input's group, if that is stored."""
    is_float = scales.is_floating_point() and scales.itemsize > 1
    if not is_float or scales.ndim != 2 or len(scales) != layer.outputs or zeros.shape != scales.shape:
        raise UnknownLayout(f"has scales or zero points that do not fit its {layer.outputs} outputs")
    count = scales.shape[1]
    zeros = zeros.to(scales.dtype)
    if groups is None:
        return StoredMatrix(codes, packing, scales, zeros, _block_size(layer.inputs, count, group_sizes))
    if groups.shape != (layer.inputs,) or groups.min() < 0 or groups.max() >= count:
        raise UnknownLayout(f"does not put each of its {layer.inputs} inputs in one of its {count} groups")
    size = max(int((groups == 0).sum()), 1)
    in_order = torch.equal(groups.long(), torch.arange(layer.inputs) // size)
    return StoredMatrix(codes, packing, scales, zeros, size, None if in_order else groups.long()[None])


def _block_size(length: int, count: int, declared: Sequence[Any]) -> int:
    """How many of `length` rows or inputs share each of `count` scales. The last block may be shorter.

    So the counts alone do not tell: 192 inputs with 2 scales may be blocks of 96, or of 128. The config's sizes decide.
    """
    if count in (1, length):
        return length // count
    fitting = {size for size in declared if isinstance(size, int) and size > 0 and -(-length // size) == count}
    if len(fitting) != 1:
        raise UnknownLayout(f"has {count} scales for {length} weights, and config.json gives no one size for that")
    return fitting.pop()
