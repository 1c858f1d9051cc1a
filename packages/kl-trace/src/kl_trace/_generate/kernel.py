"""One generated launch: its parts side by side in one grid, as Triton source and an ordinary call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kl_core import TRUE, Expr, fold
from kl_trace._compat.triton_api import TensorDescriptor
from kl_trace._example.example import dtype_name
from kl_trace._generate.helpers import helpers_of
from kl_trace._generate.items import CheckPart, Item
from kl_trace._generate.parameters import Role, Tiles
from kl_trace._generate.rewrite import find, walk
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, TileConfig
from kl_trace._generate.templates.rowwise import Elementwise, Reduction
from kl_trace._generate.values import FAULT_WORD, Load, Reduce, TensorBuffer
from kl_trace._generate.widths import Widths, narrow_test
from kl_trace._generate.writer import Writer
from kl_trace._ir.call import Descriptor, KernelCall, Pointer, Varying
from kl_trace._kernels.source import kernel_from_source
from kl_trace._sizes.arithmetic import plain, volume
from kl_trace._sizes.symbols import Size

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
_MAX_PARTS = 16  # The most parts that share one launch.
_MAX_BUFFERS = 96  # The most buffers that such parts may read and write together.
_LOOK_BACK = 6  # A part may join a kernel among this many items before it.
_MAX_LINES = 12  # The most of the user's lines that a kernel's comment lists.
# A kernel is named after up to `_NAMED` of its operators, as in `fused_addmm_relu`. Those in `_HEAVY` come first, and
# those in `_UNNAMED` appear only if the kernel has no others.
_NAMED = 4
_UNNAMED = {"copy", "clone", "to_copy", "full", "check"}
_HEAVY = {"mm", "addmm", "bmm", "baddbmm", "convolution", "scaled_dot_product_attention"}


@dataclass(frozen=True)
class Bucket:
    """A range of sizes that gets a kernel of its own.

    `where` is its condition, and `point` is a set of sizes in it. In a `wide` bucket, all integers have 64 bits.
    """

    where: Expr
    point: dict[str, int]
    wide: bool


@dataclass(eq=False)
class GeneratedKernel:
    """One generated launch. Its `parts` are independent of each other, and share its grid."""

    target: Target
    parts: list[Part] = field(default_factory=list)

    @property
    def reads(self) -> set[TensorBuffer]:
        return set().union(*(part.reads for part in self.parts))

    @property
    def writes(self) -> set[TensorBuffer]:
        return set().union(*(part.writes for part in self.parts))

    @functools.cached_property
    def buffers(self) -> list[TensorBuffer]:
        """The launch's storages, in order."""
        loaded = (value.buffer for part in self.parts for value in walk(part.values) if isinstance(value, Load))
        stored = (store.buffer for part in self.parts for store in part.stores if store.buffer is not FAULT_WORD)
        return list(dict.fromkeys([*loaded, *stored]))

    @property
    def lines(self) -> dict[str, list[str]]:
        """The user's lines that the kernel comes from, each with their operators."""
        found: dict[str, list[str]] = {}
        for operator, origin in dict.fromkeys(source for part in self.parts for source in part.sources):
            found.setdefault(origin, []).append(operator)
        return found

    @property
    def name(self) -> str:
        operators = list(dict.fromkeys(operator for part in self.parts for operator, _ in part.sources))
        named = [name for name in operators if name not in _UNNAMED] or operators
        named.sort(key=lambda name: name not in _HEAVY)
        return "_".join(["fused", *named[:_NAMED]]).replace("scaled_dot_product_", "")

    def on(self, target: Target) -> GeneratedKernel:
        """The same parts, for the one GPU of `target`."""
        return self if target is self.target else GeneratedKernel(target, self.parts)

    def takes(self, part: Part) -> bool:
        """Whether `part` can share this launch."""
        return self.parts[0].template.joins(part.template, self.target) and self._has_room(part)

    def takes_check(self, part: Part) -> bool:
        """Whether a check can share this launch. It is a small loop, which any config of a rowwise template serves."""
        return isinstance(self.parts[0].template, (Elementwise, Reduction)) and self._has_room(part)

    def _has_room(self, part: Part) -> bool:
        buffers = self.reads | self.writes | part.reads | part.writes
        return len(self.parts) < _MAX_PARTS and len(buffers) <= _MAX_BUFFERS

    @functools.cached_property
    def widths(self) -> Widths:
        """The widths of the kernel's integers, for the sizes at which its loop counts and buffer sizes fit 32 bits."""
        counts = [buffer.size for buffer in self.buffers]
        for part in self.parts:
            counts += [volume(axis.size for axis in store.free) for store in part.stores]
            counts += [axis.size for axis in part.template.axes]
            counts += [value.column.size for value in find(Reduce, part.values)]
            counts += sorted({axis.size for value in part.values for axis in value.free}, key=str)
        tests = [narrow_test(self.target, count) for count in dict.fromkeys(counts)]
        return Widths(self.target, fold("and", tests))

    def guard(self, bucket: Bucket) -> Expr:
        """The condition under which the calls that have been written for `bucket` are right."""
        return bucket.where if bucket.wide else fold("and", [bucket.where, *self.widths.assumed])

    def buckets(self) -> list[Bucket]:
        """The kernel's buckets. The first whose `where` holds applies, and each `where` includes the earlier ones."""
        target = self.target
        narrow = self.widths.region
        size, limits = self.parts[0].template.buckets(target)
        if isinstance(size, int):
            limits = []
        found: list[Bucket] = []

        def add(where: Expr, goal: int, *, wide: bool) -> None:
            """Add a bucket, unless the earlier ones cover all of its sizes. Its point has `size` near `goal`."""
            is_new = fold("and", [where, Expr.call("not", found[-1].where)]) if found else where
            point = target.point_where(is_new, size, goal)
            if point is not None:
                found.append(Bucket(where, point, wide))

        for limit in limits:
            # A config that is fast at a limit is no slower below it, so that is where a bucket is judged.
            add(fold("and", [narrow, Expr.call("le", target.expr(size), limit)]), limit, wide=False)
        beyond = 2 * max(limits, default=0)
        add(narrow, beyond, wide=False)
        add(TRUE, beyond, wide=True)
        return found

    def configs(self, bucket: Bucket) -> list[TileConfig]:
        return self.parts[0].template.configs(self.target, bucket.point, self.parts)

    def call(self, config: TileConfig, bucket: Bucket) -> KernelCall:
        """Write the kernel's source for one config and one bucket, and return the call that launches it."""
        (arch,) = self.target.archs
        template = self.parts[0].template
        early = self.target.overlap and template.loads_early(config)
        widths = Widths(self.target, bucket.where, wide=True) if bucket.wide else self.widths
        writers = [Writer(self.target, widths, loads_early=early) for _ in self.parts]
        counts = [part.template.write(w, config, part.stores) for part, w in zip(self.parts, writers, strict=True)]
        entry = writers[0]
        functions = []
        if len(writers) > 1:
            entry = Writer(self.target, widths, loads_early=False)
            functions = _dispatch(entry, writers, counts)
        source = self._source(entry, functions)
        options = {
            "num_warps": config.warps,
            "num_stages": config.stages,
            "enable_fp_fusion": template.contracts,
            "enable_reflect_ftz": template.flushes_subnormals,
        }
        arguments = {parameter.name: self._argument(passed) for passed, parameter in entry.parameters.items()}
        grid = self.target.expr(plain(sum(counts))), Expr.of(1), Expr.of(1)
        return KernelCall(kernel_from_source(source), arguments, options, grid, arch=arch.number)

    def _source(self, entry: Writer, functions: Sequence[str]) -> str:
        """The kernel's module: the helpers, the parts' `functions`, and the kernel whose body `entry` has written."""
        parameters = ", ".join(parameter.declaration for parameter in entry.parameters.values())
        program_id = "tl.program_id(0).to(tl.int64)" if entry.wide else "tl.program_id(0)"
        main = [f"def {self.name}({parameters}):", *self._comments(), f"    pid = {program_id}", *entry.lines, ""]
        helpers = helpers_of("\n".join([*functions, *entry.lines]))
        decorated = [f"@triton.jit\n{text}" for text in (*helpers, *functions)]
        return "\n\n".join([_HEADER, *decorated, "\n".join([_decorator(entry), *main])])

    def _comments(self) -> list[str]:
        """A comment for each of the user's lines that the kernel comes from."""
        # A file's name is the user's text, so it is escaped.
        comments = [f"    # {ascii(line)[1:-1]}: {', '.join(operators)}" for line, operators in self.lines.items()]
        if len(comments) > _MAX_LINES:
            comments[_MAX_LINES - 1 :] = [f"    # ... and {len(comments) - _MAX_LINES + 1} more lines"]
        return comments

    def _argument(self, key: Any) -> Any:
        """The call's argument for the parameter that takes `key`: a buffer, `Tiles` or a size."""
        expr = self.target.expr
        if key is FAULT_WORD:
            return Pointer(None, Expr.of(0), dtype_name(key.dtype), key.dtype, fault_word=True)
        if isinstance(key, TensorBuffer):
            dtype = self.target.carrier(key.dtype)
            return Pointer(self.buffers.index(key), Expr.of(0), dtype_name(dtype), dtype)
        if not isinstance(key, Tiles):
            return Varying(expr(key), float if expr(key).is_float else int, constexpr=False)
        dtype = self.target.carrier(key.buffer.dtype)
        base = Pointer(self.buffers.index(key.buffer), expr(key.offset * dtype.itemsize), dtype_name(dtype), dtype)
        # A descriptor's first four fields are its base, shape, strides and block shape. The rest keep their defaults.
        settings = {name: spec.default for name, spec in list(TensorDescriptor.__dataclass_fields__.items())[4:]}
        settings["block_shape"] = list(key.block)
        return Descriptor(base, tuple(map(expr, key.shape)), tuple(map(expr, key.strides)), settings, TensorDescriptor)


def _decorator(entry: Writer) -> str:
    """The kernel's `@triton.jit`. Of the sizes, only those that align loads are worth further variants."""
    unspecialised = [
        parameter.name
        for passed, parameter in entry.parameters.items()
        if parameter.role is Role.SIZE and passed not in entry.aligning
    ]
    if FAULT_WORD in entry.parameters:
        unspecialised.append(entry.parameters[FAULT_WORD].name)
    return f"@triton.jit(do_not_specialize={unspecialised})" if unspecialised else "@triton.jit"


def _dispatch(entry: Writer, writers: Sequence[Writer], counts: Sequence[Size]) -> list[str]:
    """Write the branches that give each part its range of programs.

    Returns the source of the parts' functions. Equal parts share one.
    """
    functions: dict[str, str] = {}
    ends = [plain(end) for end in itertools.accumulate(counts)]
    for at, w in enumerate(writers):
        names = [parameter.name for parameter in w.parameters.values()]
        text = "\n".join([f"({', '.join(['pid', *names])}):", *w.lines, ""])
        name = functions.setdefault(text, f"part{len(functions)}")
        arguments = [entry.parameter(passed, parameter.role) for passed, parameter in w.parameters.items()]
        entry.aligning |= w.aligning
        if at == 0:
            header = f"if pid < {entry.size(ends[at])}:"
        elif at < len(writers) - 1:
            header = f"elif pid < {entry.size(ends[at])}:"
        else:
            header = "else:"
        with entry.scope(header):
            own_pid = "pid" if at == 0 else f"pid - {entry.size(ends[at - 1])}"
            entry.line(f"{name}({', '.join([own_pid, *arguments])})")
    return [f"def {name}{text}" for text, name in functions.items()]


def join_parts(items: Sequence[Item], target: Target) -> list[Any]:
    """The items, with each part in a kernel. A part joins a recent one that is like it and independent of it.

    A `CheckPart` that no kernel takes stays as it is.
    """
    joined: list[Any] = []
    for item in items:
        if not isinstance(item, Part):
            joined.append(item)
            continue
        host = None
        reads, writes = item.reads, item.writes
        for earlier in _recent(joined):
            if not (earlier.writes.isdisjoint(reads | writes) and earlier.reads.isdisjoint(writes)):
                break
            if isinstance(earlier, GeneratedKernel) and earlier.takes(item):
                host = earlier
        if host is None:
            host = GeneratedKernel(target)
            joined.append(host)
        host.parts.append(item)
    remaining = []
    for at, item in enumerate(joined):
        is_placed = isinstance(item, CheckPart) and _place_check(joined, at)
        if not is_placed:
            remaining.append(item)
    return remaining


def _recent(items: Sequence[Any]) -> Iterator[Any]:
    """The last `_LOOK_BACK` items, the latest first. Checks are yielded too, but are not counted."""
    count = 0
    for item in reversed(items):
        if not isinstance(item, CheckPart):
            count += 1
        if count > _LOOK_BACK:
            return
        yield item


def _place_check(items: Sequence[Any], at: int) -> bool:
    """Add the check `items[at]` to a kernel that sees the same indices, and return whether there is one.

    The earliest such kernel is best, since a call waits until its last check has run.
    """
    part = items[at].part
    reads = part.reads

    def until_written(others: Iterable[Any]) -> Iterator[Any]:
        return itertools.takewhile(lambda other: other.writes.isdisjoint(reads), others)

    earlier = list(until_written(reversed(items[:at])))
    for other in itertools.chain(reversed(earlier), until_written(items[at + 1 :])):
        if isinstance(other, GeneratedKernel) and other.takes_check(part):
            other.parts.append(part)
            return True
    return False
