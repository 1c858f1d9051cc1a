"""Which arguments of an operator are indices, and which values PyTorch accepts in them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kl_trace._compat.torch_api import OpOverload
from kl_trace._ir.tape import Event, Operation, Ref, is_assertion
from kl_trace._sizes.symbols import Size, product

_ALONG_DIM = {
    *("index_select", "gather", "index_copy", "index_add", "index_reduce", "index_fill"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
_TABLES = {"embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"}
_MASKS = (torch.bool, torch.uint8)


@dataclass(frozen=True)
class IndexUse:
    """An argument of an operator that holds indices.

    `ref` is the operator's `argument`, or item number `item` of it if that is a list. It holds positions along an axis
    of `size`. If it `wraps`, a negative position counts from the end. The value `ignored` stands for no position, as
    a loss's `ignore_index` does.
    """

    argument: str
    ref: Ref
    size: Size
    wraps: bool = False
    item: int | None = None
    ignored: int | None = None

    @property
    def least(self) -> Size:
        return -self.size if self.wraps else 0


def unproved_indices(event: Operation) -> list[IndexUse]:
    """The indices that may hold a value which PyTorch rejects."""
    uses = index_uses(event.op, event.arguments)
    return [use for use in uses if 0 not in use.ref.sizes and (use.argument, use.item) not in event.proved]


def needs_check(event: Event) -> bool:
    """Whether the event can fail for some values: it is an assertion, or it has an index that is not proved."""
    return is_assertion(event) or (isinstance(event, Operation) and bool(unproved_indices(event)))


def index_uses(op: OpOverload, named: Mapping[str, Any]) -> list[IndexUse]:
    """All indices among the arguments of `op`, which may work in place."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.namespace != "aten":
        return []
    if name in _ALONG_DIM:
        size = (named["self"].sizes or (1,))[named["dim"]]
        return [IndexUse("index", named["index"], size, wraps=name == "index_fill")]
    if name in _TABLES:
        return [IndexUse("indices", named["indices"], named["weight"].sizes[0])]
    if name in ("take", "put"):
        return [IndexUse("index", named["index"], product(named["self"].sizes), wraps=True)]
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        classes = named["self"].sizes[:2][-1]
        return [IndexUse("target", named["target"], classes, ignored=named["ignore_index"])]
    # Unpooling hands the user's indices to `_unsafe_index_put`. Those of `_unsafe_index` are PyTorch's own.
    return _advanced(named) if name in ("index", "index_put", "_unsafe_index_put") else []


def _advanced(named: Mapping[str, Any]) -> list[IndexUse]:
    """The integer tensors in `x[a, b]`. A mask among them is no index, and stands for as many axes as it has."""
    axis = 0
    uses = []
    for item, index in enumerate(named["indices"]):
        is_mask = index is not None and index.dtype in _MASKS
        if index is not None and not is_mask:
            uses.append(IndexUse("indices", index, named["self"].sizes[axis], wraps=True, item=item))
        axis += len(index.sizes) if is_mask else 1
    return uses


def with_index(named: Mapping[str, Any], use: IndexUse, index: object) -> dict[str, Any]:
    """An operator's arguments, with `index` in the place of `use`."""
    if use.item is None:
        return {**named, use.argument: index}
    return {**named, use.argument: [index if at == use.item else old for at, old in enumerate(named[use.argument])]}
