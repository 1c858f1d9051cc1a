"""The registry: all that kernel-lens knows about each operator.

The files in `_operators`, one for each family, fill it with the decorators below. Each stage reads only its own fields,
so no stage imports a family. Where a decorator takes `operators`, each is one overload, such as `aten.sort.stable`, or
a packet, such as `aten.sort`. A packet stands for all its overloads, and for those that work in place.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from kl_trace._compat.torch_api import OWN_NAMESPACE, OpOverload
from kl_trace._ir.tape import Operation, Ref, Scalar, leaves
from kl_trace._sizes.symbols import Size

Arguments = Mapping[str, Any]
"""All arguments of one call of an operator, by name."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Decorator(Protocol):
    """Registers a function, and gives it back."""

    def __call__(self, function: _Function, /) -> _Function: ...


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


class Call:
    """One operator on a tape, in the form that the conditions of decompositions and of ONNX faults read."""

    def __init__(self, event: Operation) -> None:
        self.named = event.arguments
        self.operands: list[Ref] = leaves(self.named, Ref)
        self.result: Ref = next(filter(None, event.outputs))

    @property
    def first(self) -> Ref:
        return self.operands[0]

    @property
    def on_floats(self) -> bool:
        return self.first.dtype.is_floating_point

    @property
    def gives_floats(self) -> bool:
        return self.result.dtype.is_floating_point

    @property
    def takes_a_size(self) -> bool:
        """Whether one of its numbers follows a dynamic size."""
        return bool(leaves(self.named, Scalar))


@dataclass(frozen=True)
class Goal:
    """What a tape is decomposed for.

    `generates` says whether kernels are generated, and `oldest_arch` is the lowest compute capability, such as 80.
    `runtime_has` says whether an overload has an ONNX form.
    """

    generates: bool
    oldest_arch: int
    runtime_has: Callable[[OpOverload], bool]


@dataclass(frozen=True)
class Decomposition:
    """An operator in terms of others, for the calls where `when` is true.

    `steps` takes the overload and then its arguments. It may give `NotImplemented`, to leave a call as it is.
    """

    steps: Callable[..., Any]
    when: Callable[[Call, Goal], bool]


@dataclass(frozen=True)
class OnnxFault:
    """What an operator's ONNX form gets wrong, for the calls where `when` is true. `text` continues "Its form ..."."""

    text: str
    when: Callable[[Call], Any]


class WhenEmpty(enum.Enum):
    """What the trace of an operator is good for where a dynamic size is 0. Operators are traced as if none were."""

    UNKNOWN = enum.auto()  # It needs a graph of its own: ONNX Runtime's TopK, for one, would end the process.
    GIVES_EMPTY = enum.auto()  # It is right if its results are then empty too, as a pointwise operator's are.
    RIGHT = enum.auto()  # It is right anyway, as a sum is.


@dataclass
class OperatorFacts:
    """What is known about one overload. Each field is described at the decorator or the function that sets it."""

    # For capture and for eager runs.
    demands: Callable[[Arguments], None] | None = None
    indices: Callable[[Arguments], list[IndexUse]] | None = None
    rejects: Callable[[Arguments], str | None] | None = None
    traced_as: Callable[..., Any] | None = None
    on_complex: Callable[..., Any] | None = None
    # For the passes.
    decompositions: list[Decomposition] = field(default_factory=list)
    generated_in_parts: bool = False
    when_empty: WhenEmpty = WhenEmpty.UNKNOWN
    rule: Callable[..., None] | None = None
    works_in_place: Callable[[Operation], bool] | None = None
    # For lowering.
    onnx_faults: list[OnnxFault] = field(default_factory=list)
    onnx_cliff: Callable[[Call], bool] | None = None


_OPERATORS: dict[OpOverload, OperatorFacts] = collections.defaultdict(OperatorFacts)
_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_LIBRARY = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")


def about(op: OpOverload) -> OperatorFacts:
    """What is known about an overload. For one that no family names, that is nothing."""
    return _OPERATORS[op]


def function_form(name: str) -> Callable[..., Any] | None:
    """What `traces_function` has registered for the function `name` of PyTorch."""
    return _FUNCTIONS.get(name)


def _entries(operators: tuple[Any, ...]) -> Iterator[OperatorFacts]:
    for operator in operators:
        if isinstance(operator, OpOverload):
            yield about(operator)
            continue
        in_place = getattr(torch.ops.aten, f"{operator.__name__}_", None)
        for packet in filter(None, (operator, in_place)):
            for name in packet.overloads():
                yield about(getattr(packet, name))


def _setting(name: str, operators: tuple[Any, ...]) -> _Decorator:
    def register(function: _Function) -> _Function:
        for entry in _entries(operators):
            setattr(entry, name, function)
        return function

    return register


def demands(*operators: Any) -> _Decorator:
    """Register what the real kernels demand of sizes, where the fake ones do not check it.

    The function takes the `Arguments`, and raises PyTorch's kind of error. What it asks about a dynamic size becomes a
    guard, so a call that eager would reject lies outside the graph's range.
    """
    return _setting("demands", operators)


def indices(*operators: Any) -> _Decorator:
    """Register a function from the `Arguments` to an `IndexUse` for each that holds indices. A run checks those."""
    return _setting("indices", operators)


def rejects(*operators: Any) -> _Decorator:
    """Register a function that says which values among real `Arguments` PyTorch rejects, other than indices.

    On a GPU such a value ends the CUDA context, so no eager run on made-up inputs may pass it.
    """
    return _setting("rejects", operators)


def traced_as(*operators: Any) -> _Decorator:
    """Register what capture runs in place of an operator that fake tensors get wrong.

    The function takes the operator's arguments. It may give `NotImplemented`, to have a call recorded as it is.
    """
    return _setting("traced_as", operators)


def traces_function(*names: str) -> _Decorator:
    """Like `traced_as`, for a function that PyTorch takes apart before capture sees an operator.

    The decorated function takes PyTorch's own, and then its arguments.
    """

    def register(function: _Function) -> _Function:
        _FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def on_complex(*operators: Any) -> _Decorator:
    """Register an operator's form on complex tensors, in terms of their parts.

    The function takes the result's dtype and then the arguments. It gives the result's two parts, or one real tensor.
    """
    return _setting("on_complex", operators)


def generating(call: Call, goal: Goal) -> bool:
    """The condition of a decomposition whose parts are meant for the generator."""
    return goal.generates


def rewrites(*operators: Any, when: Callable[[Call, Goal], bool] = lambda call, goal: True) -> _Decorator:
    """Register the `steps` of a `Decomposition`. They take the overload first, and may call it with other arguments."""

    def register(steps: _Function) -> _Function:
        for entry in _entries(operators):
            entry.decompositions.append(Decomposition(steps, when))
        return steps

    return register


def decomposes(*operators: Any, when: Callable[[Call, Goal], bool] = lambda call, goal: True) -> _Decorator:
    """Like `rewrites`, for a function that takes only the operator's arguments."""

    def register(steps: _Function) -> _Function:
        rewrites(*operators, when=when)(lambda _, *args, **kwargs: steps(*args, **kwargs))
        return steps

    return register


def generated_in_parts(*operators: Any) -> None:
    """Say that PyTorch's decompositions of these end in operators with rules, and so beat the runtime's own.

    That is taken for granted of pointwise operators.
    """
    for entry in _entries(operators):
        entry.generated_in_parts = True


def when_empty(behaviour: WhenEmpty, *operators: Any) -> None:
    """Say what the traces of these operators are good for where a dynamic size is 0."""
    for entry in _entries(operators):
        entry.when_empty = behaviour


def rule(*operators: Any) -> _Decorator:
    """Register how the generator computes an operator.

    The function takes the `LoopProgram`, the operator's first result, and all its arguments in order, with views for
    tensors. It may leave a part of the work to the runtime's library, or all of it by raising `Unsupported`.
    """
    return _setting("rule", operators)


def works_in_place(*operators: Any) -> _Decorator:
    """Register a function that says whether the rule can write an event's result over its first argument."""
    return _setting("works_in_place", operators)


def onnx_fault(text: str, *operators: Any, when: Callable[[Call], Any] = lambda call: True) -> None:
    """Say what the ONNX form of these operators gets wrong. Such a call is generated, or else refused."""
    for entry in _entries(operators):
        entry.onnx_faults.append(OnnxFault(text, when))


def onnx_cliff(*operators: Any) -> _Decorator:
    """Register a function that says whether a `Call` is many times slower in ONNX's operators than in eager.

    `optimize="auto"` then generates kernels, also for a model that launches none.
    """
    return _setting("onnx_cliff", operators)


def own_operator(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> OpOverload:
    """Define an operator of our own, so that capture can record something whole that PyTorch has no operator for.

    `real` computes it, and `fake` gives empty results in the right layout.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{OWN_NAMESPACE}::{name}", fake, lib=_LIBRARY)
    overload: OpOverload = getattr(getattr(torch.ops, OWN_NAMESPACE), name).default
    return overload
