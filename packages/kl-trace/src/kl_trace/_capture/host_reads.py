"""Gives the model's code a symbol for each value that it reads on the host, as `x.sum().item()` does.

Each such value is put together from sizes, which are integers from 0 to `LIMIT`. A float, for example, takes three: its
digits, its exponent and its sign. The GPU computes these sizes, and a later stage has them as dynamic sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kl_core import Expr, HostRead, Symbol
from kl_trace._capture.shims.conversions import Site, calls_on
from kl_trace._capture.storages import Storages
from kl_trace._example.origin import origin, refusal, trace_only, user_frames
from kl_trace._ir.cuts import Read, Unread
from kl_trace._ir.tape import KernelLaunch, Operation, follows_sizes, writes
from kl_trace._ir.value_numbers import ValueNumbers
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.points import Samples
from kl_trace._sizes.shape_env import data_dependent
from kl_trace._sizes.symbols import SYMBOLIC

LIMIT = 2**31 - 2
# A plugin takes 32 sizes, the declared ones included.
MAX_SIZES = 32
_MAX_PLAIN_VALUES = 8
# It is added to each integer of a list that has a negative one, since a size cannot be negative.
_BIAS = 2**30
_KEEP_SIGN = {"clone", "_to_copy", "sum", "cumsum", "amax", "amin", "max", "min"}
_NEVER_NEGATIVE = {"argmax", "argmin", "count_nonzero", "searchsorted", "relu"}


class ConvertsRead(BaseException):
    """The code at `site` makes a plain number of a value that it has read. Trace again, and keep the symbol."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site


class HostReads:
    """The values that the traced code reads on the host, each as a symbol.

    - `changing`: the addresses of the model's own tensors that it changes.
    - `sites`: the lines on which `int`, `float` and `len` keep a symbol. See `Conversions`.
    - `allowed`: whether the model may read values on the host. If not, each read is refused.
    - `found`: the reads of the last call of `forward`, in order.
    """

    def __init__(
        self, storages: Storages, declaration: Declaration, changing: set[int], sites: set[Site], *, allowed: bool
    ) -> None:
        self._storages = storages
        self._env = storages.env
        self._declaration = declaration
        self._changing = changing
        self._sites = sites
        self._allowed = allowed
        self._numbers = ValueNumbers(storages.tape)
        self._known: dict[Hashable, Any] = {}
        self.found: list[Read] = []

    def start_call(self) -> None:
        self.found = []
        self._known = {}

    def key(self, tensor: Tensor) -> Hashable:
        """A key that is equal for tensors that have the same elements."""
        return self._numbers.key(self._storages.ref(tensor))

    def is_read(self, number: Any) -> bool:
        """Whether `number` depends on a value that the host has read."""
        return isinstance(number, SYMBOLIC) and not self._env.reads.isdisjoint(self._env.symbols.expr(number).symbols)

    def is_known(self, tensor: Tensor, *, at_all_sizes: bool = False) -> bool:
        """Whether the weights and the sizes decide its elements. With `at_all_sizes`, the weights alone must."""
        tape = self._storages.tape
        events, storages = tape.history(self._storages.ref(tensor).storage)
        for storage in (tape.storages[at] for at in storages):
            if storage.kind == "input" or (storage.data is not None and storage.data.data_ptr() in self._changing):
                return False
        read = Unread(tape, self._env.reads, self._env.symbols.expr)
        for event in events:
            if isinstance(event, KernelLaunch) or read.is_in(event):
                return False
            if at_all_sizes and follows_sizes(event, tape.storages):
                return False
        return not read.is_in(self._storages.ref(tensor))

    def count(self, tensor: Tensor, what: str, most: Any = LIMIT) -> Any:
        """The integer in `tensor`. If it is negative or above `most`, a run fails."""
        high = min(self._env.bounds(most)[1] if isinstance(most, torch.SymInt) else most, LIMIT)
        if high == 0:
            return 0
        if self.is_known(tensor, at_all_sizes=True):
            return int(tensor.item())
        if not self._allowed:
            raise data_dependent(f"reads {what}")
        if (key := self.key(tensor)) not in self._known:
            self._require_room(1)
            value = tensor.long().clamp(-1, LIMIT + 1).int()
            symbol = Symbol(self._next_name(), 0, high)
            described = HostRead(symbol.name, origin(), what)
            position = len(self._storages.tape.events)
            self.found.append(
                Read(symbol, self._env.symbols.expr(most), self._storages.ref(value), position, described)
            )
            sizes = self._env.sizes
            self._known[key] = sizes[symbol.name] if symbol.name in sizes else self._env.define_unread(symbol)
        return self._known[key]

    def numbers(self, tensor: Tensor, what: str) -> list[Any]:
        """What `tensor.flatten().tolist()` gives."""
        if not self._allowed:
            raise data_dependent(f"reads a tensor's value ({what})")
        self._require_room(int(tensor.numel()) - len(self.found))
        items = tensor.flatten().unbind()
        if tensor.is_floating_point():
            return list(map(self._float, items))
        if tensor.dtype == torch.bool:
            # All are read before any is tested, so that one stage reads them all.
            truths = [self._truth(item, "a condition") for item in items]
            return list(map(bool, truths))
        if self._is_never_negative(tensor):
            return [self.count(item, "an integer") for item in items]
        if len(items) == 1:
            value = items[0].long()
            size = self.count(torch.where(value < 0, -1 - value, value), "an integer's magnitude")
            if self._truth(value < 0, "whether an integer is negative"):
                return [-1 - size]
            return [size]
        is_signed = (tensor < 0).any()
        sizes = [self.count(item.long() + is_signed * _BIAS, "an integer of a list") for item in items]
        if self._truth(is_signed, "whether a list has a negative"):
            return [size - _BIAS for size in sizes]
        return sizes

    def _require_room(self, more: int) -> None:
        declared = len(self._declaration.symbols) - len(self._declaration.reads)
        if declared + len(self.found) + more > MAX_SIZES:
            raise refusal(
                f"brings a call to more than {MAX_SIZES} dynamic sizes and numbers read on the host, where a float "
                "counts as 3",
                "Compute with tensors, as torch.where does, or give a loop a fixed number of steps.",
            )

    def _truth(self, tensor: Tensor, what: str) -> Any:
        return self.count(tensor, what, 1) != 0

    def _float(self, item: Tensor) -> Any:
        """Read a float as the three fields of its float32 bits, and put them together as a symbolic float."""
        if item.dtype == torch.float64:
            raise refusal("reads a float64 on the host", "Read it as float32, or compute with the tensor.")
        bits = item.float().view(torch.int32)
        field = (bits >> 23) & 255
        # A normal number has an implicit leading 1. A subnormal one, whose exponent field is 0, has none.
        digits = self.count((bits & (2**23 - 1)) + (field > 0) * 2**23, "the digits of a float", 2**24 - 1)
        exponent = self.count(field.clamp(min=1) - 1, "the exponent of a float, which must be finite", 253)
        sign = 1 - 2 * self.count(bits < 0, "the sign of a float", 1)
        return torch.sym_float(sign * digits) * 2.0 ** torch.sym_float(exponent - 149)

    def _is_never_negative(self, tensor: Tensor) -> bool:
        """Whether `tensor` cannot be negative, as a sum of booleans cannot.

        No graph is then made for a negative value.
        """
        ref = self._storages.ref(tensor)
        events = self._storages.tape.events
        for event in reversed(events):
            if not ref.dtype.is_signed:
                break
            if ref.storage in (event.storages if isinstance(event, KernelLaunch) else writes(event)):
                if not isinstance(event, Operation):
                    return False
                if (name := event.op.overloadpacket.__name__) not in _KEEP_SIGN:
                    return name in _NEVER_NEGATIVE
                ref = event.args[0]
        return not ref.dtype.is_signed

    def _next_name(self) -> str:
        taken = self._declaration.example.keys() - self._declaration.reads
        names = (f"read{len(self.found)}{'_' * extra}" for extra in itertools.count())
        return next(name for name in names if name not in taken)

    def require_few_values(self, meaning: Expr) -> None:
        """Refuse to turn a value that the host reads into a plain number, if it can take many values.

        Each value would need a graph of its own.
        """
        if meaning.symbols.isdisjoint(self._env.reads):
            return
        frame = next(user_frames(), None)
        if frame is not None:
            site = frame.f_code, frame.f_lineno
            if site not in self._sites and calls_on(frame):
                raise trace_only(ConvertsRead(site))
        samples = Samples(self._declaration.symbols, self._env.point)
        possible = samples.values(meaning)[samples.where(*self._env.assumed)]
        if len(np.unique(possible)) > _MAX_PLAIN_VALUES:
            raise refusal(
                "needs a plain Python number for a value that depends on the data, as range() and loops over a "
                f"tensor do, and it can take more than {_MAX_PLAIN_VALUES} values",
                "Use tensor operators or a kernel in place of the loop, or bound the value with torch._check.",
            )


def nested(items: Sequence[Any], shape: Sequence[Any]) -> Any:
    """Nest a flat list as `tolist` nests a tensor of this `shape`."""
    return np.fromiter(items, object).reshape([int(size) for size in shape]).tolist()
