"""The two plugin interfaces, and the types that each can carry."""

from __future__ import annotations

from dataclasses import dataclass

from kl_core import BuildError

BRIDGED = frozenset({"bool", "uint8"})
"""Plugins take these as int32, and convert them around the launch."""

PLUGIN_VERSION = "1"

HALVES_MARK = " halves="
"""Says in the name of a node with a V2 plugin which of its outputs are float16, since the network does not know.

For example, the node "scale.0 halves=10" has two outputs, of which only the first is float16.
"""


class Refusal(BuildError):
    """Something in a model that one generation of TensorRT cannot run."""


@dataclass(frozen=True)
class Api:
    """One of TensorRT's two plugin interfaces.

    `types` maps each dtype that a plugin takes to the constant for it in `kl_trt_abi.h`. `computes` has those of them
    that standard operators take too.
    """

    name: str
    versions: str
    types: dict[str, str]
    largest_dim: int

    @property
    def computes(self) -> set[str]:
        return self.types.keys() - {"int8", "float8_e4m3fn"}


_COMMON = {"float32": "kFloat", "float16": "kHalf", "int32": "kInt32", **dict.fromkeys(sorted(BRIDGED), "kInt32")}
_NEWER = {"bfloat16": "kBFloat", "int64": "kInt64", "int8": "kInt8", "float8_e4m3fn": "kFp8"}

V2 = Api("v2", "TensorRT 8.6 and 9", _COMMON, 2**31 - 1)
V3 = Api("v3", "TensorRT 10 and 11", {**_COMMON, **_NEWER}, 2**63 - 1)
APIS = {api.name: api for api in (V3, V2)}
