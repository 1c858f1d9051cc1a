"""The lines of a model's `config.pbtxt`."""

from __future__ import annotations

from dataclasses import dataclass

from kl_core._backend.server_model import config_string
from kl_core._spec.signature import TensorInfo
from kl_core.triton_server._options import ServerOptions

TYPES = {
    "bool": "TYPE_BOOL",
    **{f"{sign}int{bits}": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "TYPE_BF16",
    "text": "TYPE_STRING",
}


@dataclass(frozen=True)
class Port:
    """An input or an output, under the name that clients use. A size of -1 varies."""

    name: str
    dtype: str
    dims: tuple[int, ...]

    @staticmethod
    def of(tensor: TensorInfo) -> Port:
        return Port(tensor.name, tensor.dtype, tuple(-1 if dim.symbols else dim.integer({}) for dim in tensor.shape))


def type_and_dims(port: Port) -> str:
    """The fields that describe a tensor. The server has no scalars, so one has the shape [1]."""
    return f"data_type: {TYPES[port.dtype]} dims: {list(port.dims) or [1]}"


def declaration(role: str, port: Port, *, batched: bool = False, optional: bool = False) -> str:
    """The line that declares an input or an output, as `role` says.

    A batched model's config leaves the first axis out. If no other axis remains, clients add one of size 1.
    """
    dims = port.dims[1:] if batched else port.dims
    fields = [f"name: {config_string(port.name)}", type_and_dims(Port(port.name, port.dtype, dims))]
    if batched and len(port.dims) == 1:
        fields.append("reshape { shape: [] }")
    if optional:
        fields.append("optional: true")
    return f"{role} {{ {' '.join(fields)} }}"


def batching(options: ServerOptions) -> list[str]:
    """The lines that say whether the server joins requests."""
    lines = [f"max_batch_size: {options.max_batch_size}"]
    if options.max_batch_size:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {options.max_queue_delay_us} }}")
    return lines


def sequences(count: int, max_idle_s: int, states: list[str]) -> list[str]:
    """The lines that make the server keep `count` sequences.

    With the strategy `oldest`, one instance serves several sequences in turn.
    """
    return [
        "sequence_batching {",
        f"  max_sequence_idle_microseconds: {max_idle_s * 1_000_000}",
        f"  oldest {{ max_candidate_sequences: {count} }}",
        *(f"  {line}" for line in states),
        "}",
    ]
