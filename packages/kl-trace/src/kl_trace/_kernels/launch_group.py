"""All the ways in which one launch of the model may be performed, and the spec that they make."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kl_core import TRUE, Binary, Buffer, Domain, Expr, KernelSpec, SizeSource, TraceError, Variant, fold, kernel_file
from kl_trace._ir.call import KernelCall
from kl_trace._kernels.archs import Arch
from kl_trace._kernels.binding import Binding
from kl_trace._kernels.compiler import Compiled, Compiler, Unusable, unusable
from kl_trace._kernels.params import check_against_ptx, lay_out, written_buffers
from kl_trace._kernels.recipe import write_recipe
from kl_trace._kernels.source import digest, source_text
from kl_trace._kernels.variants import choose_bindings
from kl_trace._sizes.points import Array, Samples

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


class ExampleUnusable(Exception):
    """The cubin for the example itself failed. Another autotune config of `call` may do."""

    def __init__(self, call: KernelCall, error: TraceError) -> None:
        super().__init__(error)
        self.call, self.error = call, error


@dataclass
class LaunchGroup:
    """The launches that are alike, and their cubins.

    `cases` pairs each call with where it is the right one. The first that applies wins.
    """

    origin: str
    cases: Sequence[tuple[Expr, KernelCall]]
    members: list[tuple[Expr, Binding]] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    _variants: tuple[Variant, ...] = ()

    def choose(self, compiler: Compiler, samples: Samples, mask: Array) -> None:
        """Fill `members` with the bindings that cover the samples in `mask`, for each arch."""
        # The plugin takes the first variant that runs on its GPU, so sm_89 must come before sm_80.
        for arch in sorted(compiler.archs, key=lambda arch: -arch.number):
            for where, call in self.cases:
                if call.arch in (None, arch.number) and (region := mask & samples.where(where)).any():
                    self.members += [(where, b) for b in choose_bindings(call, arch, samples, region, self.origin)]

    def on(self, archs: Sequence[Arch]) -> LaunchGroup:
        """The group with only the cubins for `archs`."""
        members = [(where, binding) for where, binding in self.members if binding.arch in archs]
        return LaunchGroup(self.origin, self.cases, members, self.written)

    def settle(self, compiler: Compiler, samples: Samples, mask: Array) -> list[tuple[Expr, str]]:
        """Drop the members that failed to compile. Gives what the sizes must then satisfy, and why."""
        usable = []
        reason = "CUDA's limits on a grid"
        for where, binding in self.members:
            result = compiler.result(binding)
            if isinstance(result, Compiled):
                self.written |= written_buffers(binding, result, self.origin)
                usable.append((self._guard(where, binding, result, samples, mask), binding))
            elif samples.where(where, binding.guard)[0]:
                raise ExampleUnusable(binding.call, unusable(binding, self.origin, result))
            else:
                reason = _first_line(result)
        self.members = usable
        needs = []
        for arch in compiler.archs:
            covered = fold("or", [guard for guard, binding in usable if binding.arch == arch])
            if not samples.where(covered)[0]:
                call = self.cases[-1][1]
                grid = tuple(extent.integer(samples.point(0)) for extent in call.grid)
                raise TraceError(
                    f"Kernel {call.name!r}, launched at {self.origin}, has the grid {grid}, past {_GRID_LIMITS}.",
                    "Put the largest extent on the grid's first axis.",
                )
            if not samples.always(covered, mask):
                needs.append((covered, reason))
        return needs

    @staticmethod
    def _guard(where: Expr, binding: Binding, compiled: Compiled, samples: Samples, mask: Array) -> Expr:
        limits = (_GRID_LIMITS[0] // compiled.metadata.num_ctas, *_GRID_LIMITS[1:])
        fits = [Expr.call("le", extent, limit) for extent, limit in zip(binding.call.grid, limits, strict=True)]
        # The plugin checks the grid anyway, so only a limit that is within reach narrows the guard.
        tests = [where, *_conjuncts(binding.guard), *(test for test in fits if not samples.always(test, mask))]
        return fold("and", [samples.residue(test, mask) for test in tests])

    def spec(
        self,
        compiler: Compiler,
        buffers: Sequence[Buffer],
        domain: Domain,
        sources: Sequence[SizeSource],
        files: dict[str, bytes],
    ) -> KernelSpec:
        """The spec of a launch on these `buffers`. The files that it names are added to `files`."""
        self._variants = self._variants or tuple(variant_of(compiler, *member, files) for member in self.members)
        kernels = [call.kernel for _, call in reversed(self.cases)]
        text = source_text([*kernels, *_function_arguments(self.members)])
        files[kernel_file(digest(text), "py")] = text.encode()
        needs = [
            Expr.call("select", v.guard, fold("mul", [Expr.of(v.binary.ctas * v.binary.scratch_bytes), *v.grid]), 0)
            for v in self._variants
            if v.binary.scratch_bytes
        ]
        scratch = fold("max", list(dict.fromkeys(needs))) if needs else None
        name = self.cases[-1][1].name
        spec = KernelSpec(name, "x", digest(text), tuple(buffers), self._variants, domain, tuple(sources), scratch)
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:64]
        if not stem[:1].isalpha():
            stem = f"kernel_{stem}"
        return dataclasses.replace(spec, op_type=f"{stem}_{digest(spec.to_json())[:12]}")


def _first_line(reason: Unusable) -> str:
    lines = str(reason).strip().splitlines()
    return (lines[0] if len(lines) == 1 else lines[-1]).rstrip(".")


def _conjuncts(test: Expr) -> list[Expr]:
    if test.op == "and":
        return [part for arg in test.args for part in _conjuncts(arg)]
    return [] if test == TRUE else [test]


def _function_arguments(members: list[tuple[Expr, Binding]]) -> list[object]:
    return [leaf.value for _, binding in members for leaf in binding.leaves if hasattr(leaf.value, "get_capture_scope")]


def variant_of(compiler: Compiler, guard: Expr, binding: Binding, files: dict[str, bytes]) -> Variant:
    """The spec's record of one compiled binding. Its cubin and its listings are added to `files`."""
    compiled = compiler.result(binding)
    assert isinstance(compiled, Compiled)
    metadata = compiled.metadata
    layout = lay_out(binding, compiled)
    params = tuple(param for _, made in layout for param in made)
    overlapping = compiler.overlapping(binding)
    ptx, cubin = overlapping or (compiled.asm["ptx"], compiled.asm["cubin"])
    check_against_ptx(binding.call.name, params, ptx)
    recipe = write_recipe(binding, layout)
    binary = Binary(
        digest=digest(cubin, recipe),
        arch=binding.arch.name,
        entry=compiled.name,
        threads=32 * metadata.num_warps,
        shared_bytes=metadata.shared,
        registers=compiled.n_regs,
        ctas=metadata.num_ctas,
        cooperative=bool(metadata.launch_cooperative_grid),
        pdl=overlapping is not None,
        scratch_bytes=metadata.global_scratch_size,
        driver=_oldest_driver(ptx, binding.arch.number),
    )
    contents = {"cubin": cubin, "ptx": ptx, "ttir": _without_locations(compiled.first_ir), "json": recipe}
    for suffix, data in contents.items():
        files[kernel_file(binary.digest, suffix)] = data if isinstance(data, bytes) else data.encode()
    constants = {leaf.name: _shown(leaf.stand_in) for leaf, made in layout if not made}
    constants |= {name: str(getattr(metadata, name)) for name in ("num_warps", "num_stages")}
    return Variant(guard, binding.call.grid, params, binary, constants)


def _oldest_driver(ptx: str, arch: int) -> int:
    """The CUDA version that a driver must support to load the cubin, such as 12080 for 12.8."""
    if re.search(r"^\.version 9", ptx, re.M):
        return 13000
    if arch >= 100:
        return 12080
    return 12000


def _shown(value: object) -> str:
    return str(getattr(value, "__name__", value))


def _without_locations(ttir: str) -> str:
    lines = (line for line in ttir.splitlines(keepends=True) if not line.startswith("#loc"))
    return re.sub(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", "", "".join(lines))
