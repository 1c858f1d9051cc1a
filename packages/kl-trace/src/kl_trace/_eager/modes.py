"""Modes that change what PyTorch's operators do during an eager run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kl_trace._capture.recorder import _EMPTY
from kl_trace._capture.result_layout import memory_of
from kl_trace._capture.shims.no_gpu import kept_on_cpu, pretended_answer
from kl_trace._compat.subclasses import is_wrapper
from kl_trace._compat.torch_api import OpOverload, TorchDispatchMode, python_kernel, storage_id, without_function_modes
from kl_trace._eager.contested_writes import Contested, contested_writes
from kl_trace._interpreter.memory import bits_of
from kl_trace._ir.tape import leaves, named_arguments

# How far two right implementations of one operator may be apart, relative to its result.
_ROUNDING = {torch.float64: 2**-49, torch.float32: 2**-20, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_TF32 = 2**-10
# How far equal rows of a batch may drift apart in a deep model: in float32, and with less precision.
_DRIFT, _COARSE_DRIFT = 2**-9, 2**-2

aten = torch.ops.aten
# These operators give values and positions, and may take any position of a tie.
_GROUPED = {aten._grouped_mm.default, aten._scaled_grouped_mm.default}
_SELECTIONS = {aten.kthvalue.default, aten.median.dim, aten.nanmedian.dim, aten.sort.default, aten.topk.default}


class AsTraced(TorchFunctionMode):
    """Runs custom operators inline. With `pretend`, the model's code is told that its CPU tensors are on a GPU."""

    def __init__(self, *, pretend: bool) -> None:
        super().__init__()
        self._pretend = pretend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (body := python_kernel(func, args, kwargs)) is not None:
            with self:
                return body(*args, **kwargs)
        if self._pretend:
            name = getattr(func, "__name__", "")
            if name == "__get__":  # A property, such as `is_cuda`.
                name = getattr(func.__self__, "__name__", "")
            if (answer := pretended_answer(name, args)) is not NotImplemented:
                return answer
            args, kwargs = kept_on_cpu(name, args, kwargs)
            if name == "histc" and args and not args[0].is_floating_point():  # Only the GPU's counts integers.
                return func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Disturbance:
    """A change to an eager run that a right result must not depend on.

    New `empty` tensors are filled with `floats` or `integers`. If `sign` is 1 or -1, each result is also off by one
    rounding, and ties are broken at random. `seed` chooses the directions, and the opposite `sign` reverses them.
    """

    floats: float = 0.0
    integers: int = 0
    seed: int = 0
    sign: int = 0


class Disturbed(TorchDispatchMode):
    """A dispatch mode that changes an eager run in ways that a right result must not depend on.

    An operator may compute in TF32 if its name contains one of the strings in `tf32`, such as "mm". `is_coarse` says
    whether the run has met such an operator, or a float of 16 bits or fewer.
    """

    def __init__(self, disturbance: Disturbance, tf32: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._disturbance = disturbance
        self._tf32 = tf32
        self._generators: dict[torch.device, torch.Generator] = {}
        self.is_coarse = False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # The subclass goes first, and what it calls is disturbed.
        result = func(*args, **(kwargs or {}))
        with without_function_modes():
            self._vary_what_is_open(func, args, kwargs or {}, result)
            may_use_tf32 = any(part in func.__name__ for part in self._tf32)
            if not self.is_coarse:
                self.is_coarse = may_use_tf32 or any(map(_is_narrow, leaves((args, result), torch.Tensor)))
            if func.overloadpacket in _EMPTY:
                result.fill_(self._filling(result))
            elif self._disturbance.sign and func.overloadpacket is not aten.lift_fresh:
                given = memory_of((args, kwargs or {}))
                for tensor in leaves(result, torch.Tensor):
                    if storage_id(tensor) not in given:
                        self.round(tensor, _TF32 if may_use_tf32 and tensor.dtype == torch.float32 else 0)
        return result

    def round(self, tensor: torch.Tensor, at_least: float = 0) -> None:
        """Move each element up or down by one rounding, in place. `at_least` is a lower limit on the relative step.

        Whole numbers stay as they are, since they may be masks, counts or indices.
        """
        if not self._disturbance.sign or tensor.dtype not in _ROUNDING:
            return
        draws = torch.empty_like(tensor).bernoulli_(0.5, generator=self._generator(tensor.device))
        step = self._disturbance.sign * max(_ROUNDING[tensor.dtype], at_least)
        tensor.copy_(torch.where(tensor == tensor.round(), tensor, tensor + tensor * (2 * draws - 1) * step))

    def _vary_what_is_open(self, func: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Vary what PyTorch leaves open.

        That is the position of a tie, the rows past the last group, and an element that is given several values.
        """
        if func in _SELECTIONS and self._disturbance.sign:
            result[1].copy_(func(self._without_ties(args[0]), *args[1:], **kwargs)[1])
        elif func is aten.mode.default and self._disturbance.sign and args[0].ndim:
            dim = named_arguments(func, args, kwargs)["dim"]
            modes = result[0] if result[0].ndim == args[0].ndim else result[0].unsqueeze(dim)
            places = args[0] == modes
            result[1].copy_(self._without_ties(places).argmax(dim).view_as(result[1]))
        elif func in _GROUPED and (args[0].ndim, args[1].ndim) == (2, 3):
            ends = named_arguments(func, args, kwargs)["offs"]
            unwritten = torch.arange(len(result), device=result.device) >= ends[-1]
            result.masked_fill_(unwritten[:, None], self._disturbance.floats)
        elif (contested := contested_writes(func, args, kwargs, result)) is not None:
            if self._disturbance.sign > 0:
                winners = contested.highest
            elif self._disturbance.sign < 0 or self._is_drift(contested, result):
                winners = contested.lowest
            else:  # Such elements then count as uninitialised.
                winners = torch.full_like(contested.lowest, self._filling(result))
            bits_of(result).put_(contested.places, bits_of(winners.to(result.dtype)))

    def _is_drift(self, contested: Contested, result: torch.Tensor) -> bool:
        """Whether the contested values differ only by rounding.

        Made-up inputs repeat a row, so all rows may write nearly the same values to one slot of a cache. If that slot
        counted as uninitialised, nothing that the model computes from it could be compared.
        """
        return result.is_floating_point() and contested.is_within(_COARSE_DRIFT if self.is_coarse else _DRIFT)

    def _filling(self, tensor: torch.Tensor) -> float:
        return self._disturbance.floats if tensor.is_floating_point() else self._disturbance.integers

    def _without_ties(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with tiny noise that orders only its equal elements. The opposite sign reverses their order."""
        wide = tensor.double()
        draws = torch.empty_like(wide).uniform_(generator=self._generator(tensor.device))
        step = wide.abs().nan_to_num(0, 0) * _ROUNDING[torch.float64] * 64 + torch.finfo(torch.float64).tiny
        return wide + draws * step * self._disturbance.sign

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._disturbance.seed)
        return self._generators[device]


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() <= 2
