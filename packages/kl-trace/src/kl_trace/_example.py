"""The example arguments of a model, and the nesting of what it returns."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kl_core import DTYPES, TraceError, Tree, UsageError
from kl_trace._layout import dense_copy, order_of


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise TraceError(f"The model uses a tensor of {name}.", f"Use one of {', '.join(DTYPES)}.")
    return name


def tree_of(value: Any, label: str, leaf: Callable[[torch.Tensor, str], Tree]) -> Tree:
    """`leaf` is given each tensor in turn, with a label for it."""
    if isinstance(value, torch.Tensor):
        return leaf(value, label)
    if value is None or type(value) in (bool, int, float, str):
        return Tree("constant", value)
    kind: Any
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        kind, items = "record" if dataclasses.is_dataclass(value) else "dict", dict(value)
    elif dataclasses.is_dataclass(value):
        kind, items = "record", {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and (fields := getattr(value, "_fields", getattr(value, "__match_args__", None))):
        kind, items = "namedtuple", dict(zip(fields, value, strict=True))
    elif isinstance(value, (tuple, list)):
        children = tuple(tree_of(item, f"{label}[{i}]", leaf) for i, item in enumerate(value))
        return Tree("list" if isinstance(value, list) else "tuple", children=children)
    else:
        raise TraceError(
            f"{label} is a {type(value).__name__}, which a compiled model can neither take nor return.",
            "Wrap the model so that it uses only tensors and plain constants, in tuples, lists and dicts.",
        )
    children = tuple(tree_of(item, f"{label}[{key!r}]", leaf) for key, item in items.items())
    return Tree(kind, children=children, keys=tuple(items))


def _refill(value: Any, tensors: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, Mapping):
        return {key: _refill(item, tensors) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_refill(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A new dense tensor, which repeats or cuts `tensor` along each axis and keeps their order in memory."""
    tensor, order = tensor.detach(), order_of(tensor)
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = torch.cat([tensor] * -(-size // tensor.shape[axis]), axis).narrow(axis, 0, size)
    return dense_copy(tensor, order)


class Example:
    """`tensors` are the graph's inputs, and `labels` are what the user calls them."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"Expected a torch.nn.Module, got a {type(module).__name__}.", "Wrap it in a module.")
        for name in (name for name, part in module.named_modules() if isinstance(part, torch.jit.ScriptModule)):
            culprit = f"The submodule {name!r}" if name else "The model"
            raise UsageError(
                f"{culprit} is a TorchScript module, whose forward is no longer Python.",
                "Pass the module as it was before torch.jit.script or torch.jit.trace.",
            )
        self.module = module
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
        self.args_tree = Tree("tuple", children=tuple(map(self._tree, self.args, names)))
        self.kwargs_tree = Tree(
            "dict", None, tuple(map(self._tree, self.kwargs.values(), self.kwargs)), tuple(self.kwargs)
        )
        devices = {tensor.device for tensor in self.tensors} or {t.device for t in module.state_dict().values()}
        if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
            raise UsageError(f"The example is on {sorted(map(str, devices))}.", "Put it on one GPU, or on the CPU.")
        self.device = devices.pop() if devices else torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    def _tree(self, value: Any, label: str) -> Tree:
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            raise UsageError(f"Input {label!r} is a dataclass.", "Wrap the model so that it takes a dict or a tuple.")
        return tree_of(value, label, self._leaf)

    def _leaf(self, tensor: torch.Tensor, label: str) -> Tree:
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

    def resized(self, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """New dense inputs of these shapes. They repeat or cut the example, so they hold only its values."""
        return [resize(tensor, shape) for tensor, shape in zip(self.tensors, shapes, strict=True)]
