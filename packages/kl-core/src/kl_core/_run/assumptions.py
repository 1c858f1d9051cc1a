"""Refuses a call in which the model's code would do something else than it did in the trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kl_core._arrays.torch_overrides import active_mode, overridden_by
from kl_core._arrays.views import View, is_torch
from kl_core._errors import InputError, UsageError
from kl_core._spec.signature import Assumption, Signature, TensorInfo


def require_assumptions(signature: Signature, views: Sequence[View]) -> None:
    """Raise an `InputError` if the inputs break what the graph assumes of their identity or layout.

    `views` are those of the caller's own arrays, and have the signature's shapes.
    """
    _require_plain_torch(signature.inputs, views)
    for assumption in signature.assumptions:
        infos = [signature.inputs[at] for at in assumption.inputs]
        given = [views[at] for at in assumption.inputs]
        if assumption.kind in ("distinct", "separate"):
            _require_apart(assumption, infos, given)
        else:
            for info, view in zip(infos, given, strict=True):
                _require_placed_alike(assumption, info, view)


def _require_plain_torch(infos: Sequence[TensorInfo], views: Sequence[View]) -> None:
    tensors = {info.label: view.owner for info, view in zip(infos, views, strict=True) if is_torch(view.owner)}
    for label, tensor in tensors.items():
        kind: type = type(tensor)
        if (name := overridden_by(kind)) is not None:
            raise InputError(
                f"Input {label!r} is a {kind.__name__}, whose own {name} a compiled model would not run.",
                "If that changes no number, pass as_subclass(torch.Tensor). "
                "Otherwise do its work in forward, on plain tensors.",
            )
    if tensors and (mode := active_mode()) is not None:
        raise UsageError(
            f"The call is under the PyTorch mode {type(mode).__name__}, which cannot see a compiled model's operators.",
            "Call it outside that mode, or enter the mode inside forward and compile again.",
        )


def _require_apart(assumption: Assumption, infos: Sequence[TensorInfo], views: Sequence[View]) -> None:
    """Refuse inputs that are one tensor, or that share a storage, unless the example's did in the same way."""
    by_identity = assumption.kind == "distinct"
    keys = [_identity_of(view) if by_identity else _storage_of(view) for view in views]
    # For each input, the position of the first one with the same key: (x, y, x) gives (0, 1, 0).
    firsts = tuple(keys.index(key) for key in keys)
    if firsts == assumption.like_example:
        return
    for at, first in enumerate(firsts):
        if first != at:
            shared = "are one tensor" if by_identity else "share their memory"
            raise InputError(
                f"Inputs {infos[first].label!r} and {infos[at].label!r} {shared}. The model was compiled for "
                f"separate tensors, and the code at {assumption.origin} can tell the difference.",
                "To get the result for separate tensors, pass a clone(). To get the other, compile a "
                "function that takes the tensor once and passes it on twice.",
            )


def _require_placed_alike(assumption: Assumption, info: TensorInfo, view: View) -> None:
    if assumption.kind == "layout":
        in_examples_order = view.permuted(info.order) if info.order else view
        fits = in_examples_order.is_dense
    else:
        fits = view.address == _storage_of(view) or 0 in view.shape
    if not fits:
        raise InputError(
            f"Input {info.label!r} does not lie in memory as the example did, and the code at {assumption.origin} "
            "can tell the difference.",
            "Pass a copy that is laid out as the example was, or compile with this layout as the example.",
        )


def _identity_of(view: View) -> int:
    """The `id` of the caller's array. For a view through DLPack, the owner is a pair of the capsule and that array."""
    array: Any = view.owner[-1] if type(view.owner) is tuple else view.owner
    return id(array)


def _storage_of(view: View) -> int:
    """The address at which the view's storage starts. Only a torch tensor knows it, so others give their own address.

    An empty storage has the address 0 and shares nothing, so it gets a negative number of its own.
    """
    start: int = view.owner.untyped_storage().data_ptr() if is_torch(view.owner) else view.address
    return start or -_identity_of(view)
