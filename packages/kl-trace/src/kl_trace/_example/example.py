"""The example arguments of a model."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence, Set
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
    if dtype == torch.float8_e8m0fnu:
        raise TraceError(
            f"A tensor of {name} goes into or out of the model, to a Triton kernel, or to a standard operator.",
            "Only generated kernels take it. Pass its view(torch.uint8), and do not compile with optimize=False.",
        )
    if name not in DTYPES:
        raise TraceError(f"The model uses a tensor of {name}.", f"Use one of {', '.join(DTYPES)}.")
    return name


def _refill(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """A copy of the nested `value`, in which each tensor is replaced by the next of `tensors`."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    container = container_of(value)
    if container is None:
        return value
    return container.rebuild([_refill(item, tensors) for item in container.items.values()])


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
    """The tree of a constant, such as `3` or `(1, "a")`. It is None if `value` holds a tensor or an unknown object."""
    try:
        tree = tree_of(value, "", lambda tensor, label: Tree("tensor", 0))
    except TraceError:
        return None
    return None if tree.positions() else tree


def _defaults(signature: inspect.Signature) -> dict[str, Tree | None]:
    """The default of each parameter that has one, as `_constant` gives it."""
    return {
        parameter.name: _constant(parameter.default)
        for parameter in signature.parameters.values()
        if parameter.default is not parameter.empty
    }


def _overridden(module: torch.nn.Module, signature: inspect.Signature, bound: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of the example's constant arguments that differ from the default, or whose default is unknown.

    A call must repeat these. Values are compared by `repr`, so 1, 1.0 and True all differ.
    """
    given: dict[str, Any] = {}
    default_unknown: set[str] = set()
    if isinstance(module, torch.fx.GraphModule):  # Exporting drops the defaults.
        default_unknown.update(bound)
    for name, value in bound.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            given |= value
            default_unknown |= value.keys()
        else:
            given[name] = value
    wrapper_defaults = _defaults(inspect.signature(module.forward, follow_wrapped=False))
    defaults = _defaults(signature) | wrapper_defaults
    overridden = []
    for name, value in given.items():
        tree = _constant(value)
        if tree is None:
            continue
        if name in default_unknown or repr(defaults.get(name, tree)) != repr(tree):
            overridden.append(name)
    return tuple(overridden)


def _parameters(module: torch.nn.Module, signature: inspect.Signature, bound: Mapping[str, Any]) -> Parameters:
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    positional_only = [name for name, kind in kinds.items() if kind is inspect.Parameter.POSITIONAL_ONLY]
    either_way = [name for name, kind in kinds.items() if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    return Parameters(
        positional=(*positional_only, *either_way),
        positional_only=len(positional_only),
        defaults={name: tree for name, tree in _defaults(signature).items() if tree and name not in bound},
        overridden=_overridden(module, signature, bound),
    )


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A new dense tensor, which repeats or cuts `tensor` along each axis and keeps their order in memory."""
    order = order_of(tensor)
    tensor = tensor.detach()
    if 0 in shape or not tensor.numel():
        return dense_copy(tensor.new_zeros(tuple(shape)), order)
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            repeats = -(-size // tensor.shape[axis])  # Rounded up.
            tensor = torch.cat([tensor] * repeats, axis).narrow(axis, 0, size)
    return dense_copy(tensor, order)


class Example:
    """A module with the arguments of one call.

    - `tensors`: the tensors among the arguments, which are the graph's inputs.
    - `labels`: what the user calls each tensor, such as `batch['mask']`.
    - `bound`: the arguments, by the names of the parameters of `forward`.
    - `names`: a name for each argument of the call, such as `x` or `args[1]`.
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
        for name, submodule in module.named_modules():
            if isinstance(submodule, torch.jit.ScriptModule):
                culprit = f"The submodule {name!r}" if name else "The model"
                raise UsageError(
                    f"{culprit} is a TorchScript module, whose forward is no longer Python.",
                    "Pass the module as it was before torch.jit.script or torch.jit.trace.",
                )
        self.module = module
        self.is_made_up = False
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
                f"The example does not fit forward{self.signature}: {error}.",
                "Give its arguments as a tuple, and those that go by name as kwargs=.",
            ) from None
        names: list[str] = []
        for name, value in bound.items():
            if self.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
                names.extend(f"{name}[{i}]" for i in range(len(value)))
            else:
                names.append(name)
        self.bound = bound
        self.names = [*names[: len(self.args)], *self.kwargs]
        self.parameters = _parameters(module, self.signature, bound)
        self.args_tree = Tree("tuple", children=tuple(map(self._tree, self.args, names)))
        keyword_trees = tuple(self._tree(value, name) for name, value in self.kwargs.items())
        self.kwargs_tree = Tree("dict", children=keyword_trees, keys=tuple(self.kwargs))
        self.device = self._find_device()

    @property
    def looks_like_keywords(self) -> bool:
        """Whether the only positional argument is a dict whose keys all name parameters of `forward`."""
        if len(self.args) != 1 or not isinstance(self.args[0], Mapping):
            return False
        return bool(self.args[0]) and all(key in self.signature.parameters for key in self.args[0])

    def _find_device(self) -> torch.device:
        """The device of the inputs, or else of the weights. With neither, it is the first GPU if there is one."""
        devices = {tensor.device for tensor in self.tensors or self.module.state_dict().values()}
        if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
            raise UsageError(f"The example is on {sorted(map(str, devices))}.", "Put it on one GPU, or on the CPU.")
        if devices:
            return devices.pop()
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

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
        """Refuse an input tensor that has a Python attribute among `names`, which the model's code may read."""
        for tensor, label in zip(self.tensors, self.labels, strict=True):
            attributes = [name for name in vars(tensor) if name in names and not name.startswith("_")]
            if attributes:
                name = min(attributes)
                raise UsageError(
                    f"Input {label!r} has the attribute {name!r}, which the model's code may read. A compiled model "
                    "takes only a tensor's elements.",
                    "Pass that value as an argument of its own.",
                )

    def resized(self, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """New dense inputs of these shapes. They repeat or cut the example, so they hold only its values."""
        return [resize(tensor, shape) for tensor, shape in zip(self.tensors, shapes, strict=True)]

    def made_up(self) -> Example:
        """A copy that stands for an example of other sizes. The user never gave those, so the module may reject them.

        The copy keeps the user's tensors, since the other sizes may take gigabytes. A real run gets them `resized`.
        """
        made = copy.copy(self)
        made.is_made_up = True
        return made

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.replacements.of_operators():
            return self.module(*args, **kwargs)
