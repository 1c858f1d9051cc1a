"""With `dynamic_shapes=True`, decides which sizes the user's launches allow to vary.

An operator states what it needs of its operands' sizes, and a kernel does not. So a size that reaches a launch
varies only if the kernel is told of it, and nothing suggests that it belongs to the model, as a head size does.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterator, Sequence

import torch

from kl_core import Expr, logger
from kl_trace._ir.call import Descriptor, Varying
from kl_trace._ir.tape import KernelLaunch, Tape, leaves
from kl_trace._kernels.parameter_uses import strides_of
from kl_trace._kernels.source import source_text
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.shape_env import Guard
from kl_trace._sizes.symbols import Size

_DIVISIONS = ("floordiv", "truediv", "mod")
_ROUNDINGS = ("next_power_of_2", "log2", "eq", "ne", "lt", "le")
_SMALL_TILE = 256


def settled(declaration: Declaration, tape: Tape, guards: Sequence[Guard], expr: Callable[[Size], Expr]) -> Declaration:
    """The declaration, with the sizes that a launch objects to fixed or made equal.

    That may show more such sizes. If all may vary, the same object is returned.
    """
    checked = {name for guard in guards if _divisions(guard.holds) for name in guard.holds.symbols}
    launches = [_Launch(launch, tape, declaration, expr, checked) for launch in tape.launches]
    reasons: dict[str, str] = {}
    for launch in launches:
        for names, why in launch.objections():
            reasons = dict.fromkeys(names, f"{launch.name} {why}") | reasons
    if reasons:
        return _fixed(declaration, reasons)
    for launch in launches:
        for name in sorted(launch.untold):
            other = launch.partner(name)
            if other is None:
                reasons[name] = f"{launch.name} never compares an index with it, and so may assume whole blocks"
            else:
                declaration = declaration.without(name, other)
        if launch.untold:
            return _fixed(declaration, reasons)
    return declaration


def _fixed(declaration: Declaration, reasons: dict[str, str]) -> Declaration:
    by_reason = collections.defaultdict(list)
    for name in sorted(reasons):
        by_reason[reasons[name]].append(f"{name} = {declaration.example[name]}")
        declaration = declaration.without(name)
    for reason, sizes in by_reason.items():
        names = f"Each of {', '.join(sizes)}" if len(sizes) > 1 else sizes[0]
        logger.warning(
            "%s stays fixed: %s. To vary it anyway, give it a torch.export.Dim in dynamic_shapes.", names, reason
        )
    return declaration


class _Launch:
    """What one launch says about the sizes that reach it.

    Its `told` sizes bound its grid, its masks or its loops. Its `untold` ones only shape its tensors.
    """

    def __init__(
        self,
        launch: KernelLaunch,
        tape: Tape,
        declaration: Declaration,
        expr: Callable[[Size], Expr],
        checked: set[str],
    ) -> None:
        self._call = call = launch.call
        self._declaration = declaration
        self._storages = [tape.storages[at] for at in launch.storages]
        self._shapes = [[expr(size) for size in storage.shape] for storage in self._storages]
        self._numbers = leaves([call.arguments, call.options], Varying)
        self.name = f"kernel {call.name!r} at {launch.origin}"
        strides = strides_of(call.kernel)
        bounds = [value for name, value in call.arguments.items() if name not in strides]
        # A grid of blocks says nothing of the last block's end, unless the host has checked that it is whole.
        self.told = _symbols(
            [one.value for one in leaves(bounds, Varying) if not one.constexpr],
            *(one.shape for one in leaves(bounds, Descriptor)),
            [extent for extent in call.grid if not _divisions(extent)],
        ) | (_symbols(call.grid) & checked)
        self.untold = _symbols(*self._shapes) - self.told

    def objections(self) -> Iterator[tuple[frozenset[str], str]]:
        """Each set of sizes that should stay fixed, with the reason. A set may be empty."""
        constants = [one.value for one in self._numbers if one.constexpr]
        for constant in constants:
            yield _unrounded(constant), "takes the size as a constexpr"
        for value in (*self._call.grid, *(one.value for one in self._numbers)):
            for division in _divisions(value):
                yield _unrounded(division.args[1]), "gets a number that is divided by the size"
        tiled = _symbols([constant for constant in constants if self._grows(constant)])
        if len(tiled) > 1 or (tiled and re.search(r"\bdot(_scaled)?\(", source_text([self._call.kernel]))):
            yield tiled, "has matrix tiles that would grow with the size"
        given = [(s, shape) for s, shape in zip(self._storages, self._shapes, strict=True) if s.kind != "empty"]
        indices = any(storage.dtype in (torch.int32, torch.int64) for storage, _ in given)
        if indices and sum(bool(_symbols(shape)) for _, shape in given) > 1:
            yield _symbols(*self._shapes), "gets integers that may be indices or offsets into another tensor"
        for shape in self._shapes:
            fixed = {size.integer({}) for size in shape if not size.symbols} - {1}
            alike = frozenset(name for name in self.told - _symbols(shape) if self._size(name) in fixed)
            yield alike, "also gets a tensor with a fixed axis of that length"

    def partner(self, name: str) -> str | None:
        """The told size that the untold size `name` stands for, if there is one.

        That is the size on the same axis of another tensor of the same shape, or else the only one of the same value.
        """
        own = next(shape for shape in self._shapes if name in _symbols(shape))
        equal = {other for other in self.told - _symbols(own) if self._size(other) == self._size(name)}
        for shape in self._shapes:
            if self._at_example(shape) != self._at_example(own):
                continue
            for ours, theirs in zip(own, shape, strict=True):
                if ours == Expr.of(name) and theirs.op == "symbol" and theirs.value in equal:
                    return str(theirs.value)
        return equal.pop() if len(equal) == 1 else None

    def _size(self, name: str) -> int:
        return self._declaration.example[name]

    def _at_example(self, shape: Sequence[Expr]) -> list[int]:
        return [size.integer(self._declaration.example) for size in shape]

    def _grows(self, constant: Expr) -> bool:
        example = self._declaration.example
        largest = (example | {one.name: one.high} for one in self._declaration.symbols if one.name in constant.symbols)
        limit = max(constant.evaluate(example), _SMALL_TILE)
        return not _divisions(constant) and any(constant.evaluate(point) > limit for point in largest)


def _symbols(*groups: Sequence[Expr]) -> frozenset[str]:
    return frozenset(name for group in groups for value in group for name in value.symbols)


def _divisions(value: Expr) -> list[Expr]:
    """The quotients and remainders in `value`, outermost first."""
    found = [value] if value.op in _DIVISIONS else []
    for arg in value.args:
        found += _divisions(arg)
    return found


def _unrounded(value: Expr) -> frozenset[str]:
    """The sizes that `value` follows step by step, and not only by powers of 2 or by a test."""
    if value.op == "symbol":
        return value.symbols
    return frozenset() if value.op in _ROUNDINGS else frozenset().union(*map(_unrounded, value.args))
