"""Writes each ATen operator that `forward` runs to a tape. The operators themselves run on fake tensors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from kl_core import TraceError
from kl_trace._capture.blockers import Blockers
from kl_trace._capture.complex_numbers import in_real_operators, involves_complex, parts
from kl_trace._capture.data_sizes import DataSizes
from kl_trace._capture.extensions import extension_refusal, is_extension
from kl_trace._capture.fake_results import RememberingFakeMode
from kl_trace._capture.host_reads import HostReads, nested
from kl_trace._capture.mutations import new_contents
from kl_trace._capture.operand_types import OperandTypes
from kl_trace._capture.random_numbers import Draws
from kl_trace._capture.result_layout import laid_out, memory_of
from kl_trace._capture.storages import REWRITE, Storages
from kl_trace._capture.views import require_view_inside, squeeze
from kl_trace._compat.subclasses import is_wrapper
from kl_trace._compat.torch_api import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    as_loop,
    enable_python_dispatcher,
    is_composite,
    real_tensors,
    schema_of,
    without_function_modes,
)
from kl_trace._example.example import Example, dtype_name
from kl_trace._example.layout import inverse
from kl_trace._example.origin import origin, refusal
from kl_trace._ir.constants import Constants
from kl_trace._ir.operators import about
from kl_trace._ir.tape import (
    KernelLaunch,
    Operation,
    OptionalCopy,
    Ref,
    Scalar,
    Tape,
    Write,
    leaves,
    map_leaves,
    named_arguments,
    writes,
)
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.shape_env import SizeEnv, data_dependent
from kl_trace._sizes.symbols import SYMBOLIC, size_of

aten = torch.ops.aten

_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}
_FILLS = {aten.zeros_like: 0, aten.ones_like: 1, aten.new_zeros: 0, aten.new_ones: 1, aten.zeros: 0, aten.ones: 1}
_FILLS_WITH_VALUE = {aten.full: 1, aten.full_like: 1, aten.new_full: 2, aten.scalar_tensor: 0}
_TESTS: dict[Any, Any] = {aten.equal: torch.eq, aten.allclose: aten.isclose, aten.is_nonzero: torch.Tensor.bool}
_READ_VALUES = {aten._local_scalar_dense, *_TESTS}
_IGNORED = {aten.record_stream, aten._assert_tensor_metadata}
_METADATA = {aten.size, aten.stride, aten.storage_offset, aten.numel, aten.dim, aten.is_contiguous}
_ASSERTIONS = {aten._assert_async, aten._assert_scalar}
_BOOKKEEPING = _IGNORED | _ASSERTIONS | _METADATA | _READ_VALUES
_CREATORS = {*_EMPTY, *_FILLS, *_FILLS_WITH_VALUE}
_CHANGE_STORAGE = {aten.set_, aten.resize_, aten.resize_as_}
COPY_IF_NEEDED = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


def keeping_sizes_symbolic() -> Any:
    """Prefer PyTorch's Python forms of its operators. Some in C++ turn sizes into numbers."""
    return enable_python_dispatcher()


class Reviewer(Protocol):
    """Looks at a tape while it is recorded, for whoever will compile it. It may add guards, but never changes the tape.

    A refusal that is raised here can say in which submodule the operator is, and is listed with the others.
    """

    def review(self, event: Operation) -> None:
        """Raise a `TraceError` if the operator that has just been recorded cannot be compiled."""

    def finish(self, tape: Tape, results: list[Ref]) -> None:
        """Look at the finished tape."""


class Recorder(TorchDispatchMode):
    """Records each operator whole.

    It takes apart only what a tape cannot hold: changes in place, complex and random numbers, and sizes that depend on
    the data. `names` label constants. `reads`, `random_state` and the trace's mode for `functions` must be set before
    it records a model.
    """

    reads: HostReads
    random_state: torch.Tensor
    functions: TorchFunctionMode

    def __init__(self, env: SizeEnv, names: Mapping[int, str], blockers: Blockers) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.env = env
        self.tape = Tape()
        self.blockers = blockers
        self.fake_mode = RememberingFakeMode(env)
        self.read_by_host: dict[int, str] = {}
        self.fakes: list[weakref.ref[torch.Tensor]] = []
        self.reviewer: Reviewer | None = None
        self.operand_types: OperandTypes | None = None
        self.storages = Storages(self.tape, env, self.fake_mode, names)
        env.position = self.tape.events.__len__

    @functools.cached_property
    def _data_sizes(self) -> DataSizes:
        return DataSizes(self.reads)

    def new_inputs(self, example: Example, declaration: Declaration) -> list[torch.Tensor]:
        """Fake tensors that lie in memory as declared."""
        with real_tensors(), self.fake_mode, self.env.inside("empty"):
            if (arrangement := declaration.arrangement) is not None:
                blocks = [torch.empty(size, dtype=torch.uint8, device=example.device) for size in arrangement.sizes]
                for block in blocks:
                    self.storages.adopt(block, "input")
                return arrangement.views(blocks)
            inputs = []
            for at, shape in enumerate(declaration.at(self.env.sizes)):
                dtype = example.tensors[at].dtype
                order = declaration.orders[at]
                tensor = torch.empty([shape[axis] for axis in order] or shape, dtype=dtype, device=example.device)
                self.storages.adopt(tensor, "input", example.labels[at])
                inputs.append(tensor.permute(inverse(order)) if order else tensor)
            return inputs

    def ref(self, tensor: torch.Tensor) -> Ref:
        return self.storages.ref(tensor)

    def value_of(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        """The real contents of a tensor that does not depend on the inputs."""
        dtype_name(tensor.dtype)
        ref = self.ref(tensor)
        events, storages = self.tape.history(ref.storage)
        if not self.reads.is_known(tensor):
            raise data_dependent(f"reads a tensor's value ({what})")
        self.read_by_host.update(dict.fromkeys(storages, origin()))
        constants = Constants(self.tape, self.env.fix)
        with real_tensors():
            for storage in storages.difference(constants.memory, *map(writes, events)):
                if 0 not in self.tape.storages[storage].shape:
                    raise refusal("reads a tensor that nothing has written", "Initialise it.")
                constants.allocate(storage)
            for event in events:
                assert not isinstance(event, KernelLaunch)
                constants.apply(event)
            return constants.view(ref)

    def listed(self, tolist: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        """What `tolist(tensor)` gives. That of fake tensors would stop for each element by itself."""
        with without_function_modes(), keeping_sizes_symbolic(), self.env.inside(None):
            if self.reads.is_known(tensor):
                return tolist(tensor)
            items = self.reads.numbers(tensor, "tolist")
        self.env.hand_over_value()
        return nested(items, tensor.shape)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **(kwargs or {}))
        for kind in filter(is_wrapper, types):  # Its code is the model's, and works on the tensors that it holds.
            with self, self.functions, self.env.inside(None):
                if (result := kind.__torch_dispatch__(func, types, args, kwargs or {})) is not NotImplemented:
                    return result
        with self.env.inside(func.__name__), without_function_modes():
            if self.env.operators[0].startswith("as_strided"):  # The model's own call: a decomposition's stays inside.
                require_view_inside(func, args, kwargs or {})
            result = self._dispatch(func, args, kwargs or {})
            if not schema_of(func).is_mutable:
                with self:
                    self._data_sizes.selections.follow(func, args, kwargs or {}, result)
        self.fakes += map(weakref.ref, leaves(result, FakeTensor))
        return result

    def _dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Trace one operator. The order matters: each step sees only what the steps before it have left."""
        packet = func.overloadpacket
        if packet in _BOOKKEEPING:
            return self._bookkeeping(func, args, kwargs)
        if packet is aten.lift_fresh and not isinstance(args[0], FakeTensor):
            return self._dispatch(aten.clone.default, (self.storages.fake(args[0], literal=True),), {})
        if packet is aten._neg_view:
            raise refusal("takes the imaginary part of a conjugated view", "Call resolve_conj() on it first.")
        if packet.__name__.startswith("_foreach_"):
            with self:
                return as_loop(func, args, kwargs)
        if is_composite(func):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._draw(func, args, kwargs)
        if (error := _why_refused(func, args)) is not None:
            return self._go_past(error, func, args, kwargs)
        if schema_of(func).is_mutable:
            return self._mutate(func, args, kwargs)
        args, kwargs = map_leaves((args, kwargs), torch.Tensor, self.storages.fake)
        return self._pure(func, args, kwargs)

    def _bookkeeping(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator that makes no tensor: it asserts, or gives Python a number."""
        packet = func.overloadpacket
        if packet in _ASSERTIONS:
            return self._assert(*args, **kwargs)
        if packet in _METADATA:
            return func(*args, **kwargs)
        if packet in _READ_VALUES:
            return self._read(func, args, kwargs)
        return None

    def _pure(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator that changes none of its operands, which are all fake by now."""
        packet = func.overloadpacket
        known = about(func)
        is_complex = involves_complex(args, kwargs)
        form = known.traced_as
        if form is None and not is_complex:
            form = self._data_sizes.forms.get(func)
        if form is not None:
            with self, keeping_sizes_symbolic():
                if (result := form(*args, **kwargs)) is not NotImplemented:
                    return result
        if known.demands is not None:
            with keeping_sizes_symbolic():
                known.demands(named_arguments(func, args, kwargs))
        if packet is aten.squeeze:
            return squeeze(self.env, *args, **kwargs)
        if not _makes_tensors(func):
            return func(*args, **kwargs)
        if is_complex or packet in (aten.complex, aten.polar, aten._fft_r2c):
            return self._complex(func, args, kwargs)
        if packet in _CREATORS:
            return self._create(func, args, kwargs)
        return self._record(func, args, kwargs)

    def _read(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator that gives a Python number."""
        what = "item, bool or a comparison"
        packet = func.overloadpacket
        if all(map(self.reads.is_known, leaves(args, torch.Tensor))):
            real = map_leaves(args, torch.Tensor, lambda tensor: self.value_of(tensor, what))
            with real_tensors():
                return func(*real, **kwargs)
        with self, keeping_sizes_symbolic(), self.env.inside(None):
            if packet is aten.equal and args[0].shape != args[1].shape:
                return False
            if packet is aten.is_nonzero and args[0].numel() != 1:
                raise RuntimeError("The truth of a tensor is ambiguous unless it has one element")
            (number,) = self.reads.numbers(_TESTS[packet](*args, **kwargs).all() if packet in _TESTS else args[0], what)
        self.env.hand_over_value()
        return number

    def _assert(self, condition: torch.Tensor | bool, assert_msg: str = "") -> None:
        """An assertion. Its condition is a tensor, or a plain bool where an exported program has `torch._check`.

        Assertions inside a decomposition are left out, since the operator's own indices are checked.
        """
        if not self.env.operators[0].startswith("_assert_"):
            return
        if not isinstance(condition, torch.Tensor):
            if not condition:
                raise RuntimeError(assert_msg)
            return
        with self, keeping_sizes_symbolic():
            holds = condition.view(1).bool()
        self._log(aten._assert_async.default, (holds,), {}, ())

    def _draw(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """A random operator. It is refused if another operator calls it, as dropout does in training mode."""
        asked = self.env.operators[0].partition(".")[0].rstrip("_")
        if asked in (func.overloadpacket.__name__.rstrip("_"), "gumbel_softmax"):
            with self, keeping_sizes_symbolic():
                draws = Draws(self.storages.fake(self.random_state))
                if (result := draws.draw(func, args, kwargs)) is not NotImplemented:
                    return result
        remedy = (
            "Call eval() on the model, if only training needs them. Otherwise pass them in as an input, or draw them "
            "with torch.rand or torch.randn and no generator of your own."
        )
        return self._go_past(refusal(f"draws random numbers ({func})", remedy), func, args, kwargs)

    def _go_past(self, error: TraceError, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Refuse the model, but trace on if the shapes of the results are known. Their values are as an input's."""
        try:
            args, kwargs = map_leaves((args, kwargs), torch.Tensor, self.storages.fake)
            with keeping_sizes_symbolic():
                result = func(*args, **kwargs)
            for tensor in leaves(result, torch.Tensor):
                if tensor not in self.storages:
                    self.storages.adopt(tensor, "input")
        except Exception:
            raise error from None
        self.blockers.add(error)
        return result

    def _complex(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        packet = func.overloadpacket
        with keeping_sizes_symbolic():  # A complex mean would fix its sizes, and a sum has the same form.
            expected = (aten.sum if packet is aten.mean else func)(*args, **kwargs)
        if not isinstance(expected, torch.Tensor):
            raise refusal(f"calls {func} on complex numbers", REWRITE)
        with self, keeping_sizes_symbolic():
            if packet in _CREATORS:
                value = args[_FILLS_WITH_VALUE[packet]] if packet in _FILLS_WITH_VALUE else _FILLS.get(packet, 0)
                dtype = expected.dtype.to_real()
                pair = [torch.full(expected.shape, part, dtype=dtype, device=expected.device) for part in parts(value)]
                result = torch.complex(*pair) if expected.is_complex() else pair[0]
            else:
                result = in_real_operators(func, expected.dtype, *args, **kwargs)
            return laid_out(result, expected, memory_of((args, kwargs)))

    def _create(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        """An operator such as `zeros_like`, which takes only a shape from its operand. The tape leaves that out."""
        packet = func.overloadpacket
        tensor = func(*args, **kwargs)
        if packet in _EMPTY:
            self.storages.adopt(tensor, "empty")
            return tensor  # type: ignore[no-any-return]
        value = _FILLS[packet] if packet in _FILLS else args[_FILLS_WITH_VALUE[packet]]
        self._log(
            aten.full.default, (list(tensor.shape), value), {"dtype": tensor.dtype, "device": tensor.device}, tensor
        )
        return tensor  # type: ignore[no-any-return]

    def _record(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.operand_types is not None:
            self.operand_types.require_accepted(func, args, kwargs)
        try:
            with keeping_sizes_symbolic():
                result = func(*args, **kwargs)
        except Exception:
            if is_extension(func):  # The user can replace the operator, but not its rule for shapes.
                raise extension_refusal(func) from None
            raise
        event = self._log(func, args, kwargs, result)
        if self.reviewer is not None:
            try:
                self.reviewer.review(event)
            except TraceError as error:
                self.blockers.add(error)
        return result

    def _log(self, func: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> Operation:
        """Put an operator on the tape. The storages of `result` are new to it."""
        args, kwargs = map_leaves((tuple(args), kwargs), (torch.Tensor, *SYMBOLIC), self._plain)
        outputs = tuple(
            self.storages.adopt(item, "computed") if isinstance(item, torch.Tensor) else None
            for item in leaves(result, object)
        )
        event = Operation(func, args, kwargs, outputs, origin())
        self.tape.events.append(event)
        if func is aten.clone.default and self.env.operators[0] in COPY_IF_NEEDED and outputs[0]:
            self.tape.copies.append(OptionalCopy(args[0], outputs[0].storage, len(self.tape.events), origin()))
        return event

    def _plain(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.ref(value)
        size = size_of(value)
        return size if isinstance(size, int) else Scalar(size)

    def _mutate(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator that works in place. The tape gets the operator that does not, and then a write."""
        if torch.Tag.inplace_view in func.tags and func.overloadpacket not in _CHANGE_STORAGE:
            if not isinstance(args[0], FakeTensor):
                raise refusal(f"reshapes a tensor of the model in place ({func})", "Use the operator without the _.")
            return func(*args, **kwargs)
        with self:
            targets, results = new_contents(func, args, kwargs)
        for target, source in zip(targets, results, strict=True):
            aten.copy_.default(self.storages.fake(target), self.storages.fake(source))
            self.tape.events.append(Write(self.ref(target), self.ref(source), origin()))
            self._data_sizes.selections.copied(target, source)
        return targets[0] if len(targets) == 1 else tuple(targets)


@functools.cache
def _makes_tensors(func: OpOverload) -> bool:
    """Whether an operator gives tensors in new memory, and not views or numbers."""
    return not func.is_view and any("Tensor" in str(result.type) for result in schema_of(func).returns)


def _why_refused(func: OpOverload, args: Any) -> TraceError | None:
    """The error for an operator that no graph can hold, however it is decomposed."""
    if is_extension(func) and (schema_of(func).is_mutable or not _makes_tensors(func)):
        return extension_refusal(func)
    if "batch_norm" in func.__name__ and args[3] is not None and args[5] is True:
        return refusal("updates batch norm statistics", "Call eval() on the model.")
    return None
