"""The example arguments of a model."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from kl_core import DTYPES, Parameters, TraceError, Tree, UsageError, overridden_by
from kl_trace._example.containers import container_of, other_attributes, tree_of
from kl_trace._example.layout import dense_copy, order_of
from kl_trace._example.replacements import Replacements


def dtype_name(dtype: torch.dtype) -> str:
    """The name that bundles have for a dtype. It refuses one that they cannot hold."""
    name = str(dtype).removeprefix("torch.")
    if dtype.is_complex:
        raise TraceError(
            f"A tensor of {name} goes into or out of the model, to a Triton kernel, or to the host.",
            "Only PyTorch's operators take it. Pass what torch.view_as_real gives: torch.view_as_complex undoes that.",
        )
    if name not in DTYPES:
        raise TraceError(f"The model uses a tensor of {name}.", f"Use one of {', '.join(DTYPES)}.")
    return name


def _refill(value: Any, tensors: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    container = container_of(value)
    return container.rebuild([_refill(item, tensors) for item in container.items.values()]) if container else value


def _require_whole(value: Any, label: str) -> None:
    """Refuse an input that holds something which a call could change unnoticed."""
    if (container := container_of(value)) is None:
        return
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping) and (others := other_attributes(value)):
        raise UsageError(f"Input {label!r} has the attribute {others[0]!r}, which is no field.", "Declare it as one.")
    if re.search(r" at 0x|\b(tensor|array)\(", container.context or ""):
        raise UsageError(
            f"Input {label!r} is a pytree whose context, {container.context:.80}, cannot be compared with a call's.",
            "Make its tensors children, and keep only plain values in its context.",
        )
    for key, item in container.items.items():
        _require_whole(item, f"{label}[{key!r}]")


def _constant(value: Any) -> Tree | None:
    """Its tree, if it has one and holds no tensor."""
    try:
        tree = tree_of(value, "", lambda tensor, label: Tree("tensor", 0))
    except TraceError:
        return None
    return None if tree.positions() else tree


def _defaults(signature: inspect.Signature) -> dict[str, Tree | None]:
    every = signature.parameters.values()
    return {one.name: _constant(one.default) for one in every if one.default is not one.empty}


def _overridden(module: torch.nn.Module, signature: inspect.Signature, bound: Mapping[str, Any]) -> tuple[str, ...]:
    """The example's constants that `forward` may not take for its default. 1, 1.0 and True are three values."""
    given: dict[str, Any] = {}
    hidden = set(bound) if isinstance(module, torch.fx.GraphModule) else set()  # Exporting drops the defaults.
    for name, value in bound.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            given |= value
            hidden |= value.keys()
        else:
            given[name] = value
    of_wrapper = _defaults(inspect.signature(module.forward, follow_wrapped=False))
    defaults = _defaults(signature) | of_wrapper
    fixed = {name: tree for name, value in given.items() if (tree := _constant(value))}
    return tuple(name for name, tree in fixed.items() if name in hidden or repr(defaults.get(name, tree)) != repr(tree))


def _parameters(module: torch.nn.Module, signature: inspect.Signature, bound: Mapping[str, Any]) -> Parameters:
    every, defaults = signature.parameters.values(), _defaults(signature)
    return Parameters(
        positional=tuple(one.name for one in every if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)),
        positional_only=sum(one.kind is one.POSITIONAL_ONLY for one in every),
        defaults={name: tree for name, tree in defaults.items() if tree and name not in bound},
        overridden=_overridden(module, signature, bound),
    )


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A new dense tensor, which repeats or cuts `tensor` along each axis and keeps their order in memory."""
    tensor, order = tensor.detach(), order_of(tensor)
    if 0 in shape or not tensor.numel():
        return dense_copy(tensor.new_zeros(tuple(shape)), order)
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = torch.cat([tensor] * -(-size // tensor.shape[axis]), axis).narrow(axis, 0, size)
    return dense_copy(tensor, order)


class Example:
    """A module with the arguments of one call.

    `tensors` are the graph's inputs, and `labels` are what the user calls them. `bound` has the arguments by the
    parameters of `forward`, and `names` has a name for each argument of the call.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        args: Any,
        kwargs: Mapping[str, Any] | None = None,
        replacements: Replacements | None = None,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"Expected a torch.nn.Module, got a {type(module).__name__}.", "Wrap it in a module.")
        for name in (name for name, part in module.named_modules() if isinstance(part, torch.jit.ScriptModule)):
            culprit = f"The submodule {name!r}" if name else "The model"
            raise UsageError(
                f"{culprit} is a TorchScript module, whose forward is no longer Python.",
                "Pass the module as it was before torch.jit.script or torch.jit.trace.",
            )
        self.module, self.is_made_up = module, False
        self.replacements = replacements or Replacements()
        self.args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
        self.kwargs = dict(kwargs or {})
        self.signature = inspect.signature(module.forward)
        self.tensors: list[torch.Tensor] = []
        self.labels: list[str] = []
        try:
            bound = self.signature.bind(*self.args, **self.kwargs).arguments
        except TypeError as error:
            raise UsageError(
                f"The example does not fit forward{self.signature}: {error}.", "Pass its arguments."
            ) from None
        names = []
        for name, value in bound.items():
            spread = self.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}[{i}]" for i in range(len(value))] if spread else [name]
        self.bound, self.names = bound, [*names[: len(self.args)], *self.kwargs]
        self.parameters = _parameters(module, self.signature, bound)
        self.args_tree = Tree("tuple", children=tuple(map(self._tree, self.args, names)))
        self.kwargs_tree = Tree(
            "dict", None, tuple(map(self._tree, self.kwargs.values(), self.kwargs)), tuple(self.kwargs)
        )
        devices = {tensor.device for tensor in self.tensors} or {t.device for t in module.state_dict().values()}
        if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
            raise UsageError(f"The example is on {sorted(map(str, devices))}.", "Put it on one GPU, or on the CPU.")
        self.device = devices.pop() if devices else torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    def _tree(self, value: Any, label: str) -> Tree:
        _require_whole(value, label)
        return tree_of(value, label, self._leaf)

    def _leaf(self, tensor: torch.Tensor, label: str) -> Tree:
        if (name := overridden_by(type(tensor))) is not None:
            raise UsageError(
                f"Input {label!r} is a {type(tensor).__name__}, whose own {name} a compiled model would not run.",
                "If that changes no number, pass as_subclass(torch.Tensor). Otherwise do its work in forward, on plain "
                "tensors.",
            )
        dtype_name(tensor.dtype)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UsageError(f"Input {label!r} is a sparse or nested tensor.", "Pass a dense one.")
        self.tensors.append(tensor)
        self.labels.append(label)
        return Tree("tensor", len(self.tensors) - 1)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example's arguments, with other tensors in them."""
        remaining = iter(tensors)
        return _refill(self.args, remaining), _refill(self.kwargs, remaining)

    def require_bare_tensors(self, names: Set[str]) -> None:
        """Refuse an input with an attribute of its own, if the code may read that by one of these `names`."""
        for tensor, label in zip(self.tensors, self.labels, strict=True):
            for name in sorted(name for name in vars(tensor) if name in names and not name.startswith("_")):
                raise UsageError(
                    f"Input {label!r} has the attribute {name!r}, which the model names. A compiled model takes only "
                    "a tensor's elements.",
                    "Pass that value as an argument of its own.",
                )

    def resized(self, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """New dense inputs of these shapes. They repeat or cut the example, so they hold only its values."""
        return [resize(tensor, shape) for tensor, shape in zip(self.tensors, shapes, strict=True)]

    def made_up(self) -> Example:
        """This example, standing for one of other sizes, which the module need not accept.

        It keeps the user's tensors, since the other sizes may take gigabytes. A real run gets them `resized`.
        """
        made = copy.copy(self)
        made.is_made_up = True
        return made

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.replacements.of_operators():
            return self.module(*args, **kwargs)
