"""What a bundle knows about each launch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from kl_core import TRUE, Bundle, KernelSpec, Launch, Param, Tuning, UsageError, Variant, format_shape, kernel_file

Role = Literal["input", "output", "inout", "scalar", "null"]

_SUFFIXES = {"triton": "py", "ttir": "ttir", "ptx": "ptx"}


@dataclass(frozen=True)
class Parameter:
    """A run-time parameter. `value` is a scalar's formula, or a pointer's offset in bytes into `shape`."""

    name: str
    role: Role
    type: str
    value: str
    shape: str | None = None


@dataclass(frozen=True)
class Size:
    """A dynamic size, its range, and where the launch reads it."""

    name: str
    low: int
    high: int
    read_from: str


@dataclass(frozen=True)
class Kernel:
    """One launch. `params`, `grid`, `registers` and `shared_bytes` are those of the example's `variant`."""

    bundle: Bundle = field(repr=False, compare=False)
    launch: Launch

    @property
    def spec(self) -> KernelSpec:
        return self.bundle.manifest.kernel(self.launch.op_type)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def number(self) -> int:
        """Its position among the launches of the module's code. One whose results nothing uses leaves a gap.

        Generated launches are numbered on from there.
        """
        return self.launch.number

    @property
    def origin(self) -> str:
        return self.launch.origin

    @property
    def lines(self) -> list[str]:
        """The lines of the model that it comes from. A generated kernel may have several."""
        return list(self.launch.lines or [self.origin])

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self.spec.variants

    @property
    def variant(self) -> Variant:
        manifest = self.bundle.manifest
        return self.spec.select(manifest.archs[0], manifest.signature.example) or self.variants[0]

    @property
    def params(self) -> list[Parameter]:
        return [self._describe(param) for param in self.variant.params]

    @property
    def out_idx(self) -> list[int]:
        """The positions in `params` of the pointers into memory that the launch writes."""
        return [at for at, param in enumerate(self.params) if param.role in ("output", "inout")]

    @property
    def symbols(self) -> list[Size]:
        sizes = []
        for symbol, source in zip(self.spec.domain.symbols, self.spec.sources, strict=True):
            place = f"{self.spec.buffers[source.tensor].name}.shape[{source.axis}]"
            place = f"({place} {'+-'[source.offset > 0]} {abs(source.offset)})" if source.offset else place
            sizes.append(Size(symbol.name, symbol.low, symbol.high, place + f" // {source.scale}" * (source.scale > 1)))
        return sizes

    @property
    def is_dynamic(self) -> bool:
        """Whether its grid, an argument, a buffer's shape or the choice of variant follows a size."""
        shapes = [dim for at, buffer in enumerate(self.spec.buffers) if self._is_used(at) for dim in buffer.shape]
        return any(expr.symbols for expr in (*shapes, *(e for v in self.variants for e in v.expressions())))

    @property
    def grid(self) -> str:
        return format_shape(self.variant.grid)

    @property
    def registers(self) -> int:
        return self.variant.binary.registers

    @property
    def shared_bytes(self) -> int:
        return self.variant.binary.shared_bytes

    def get_kernel_source(self, form: Literal["triton", "ttir", "ptx"] = "triton", variant: int | None = None) -> str:
        """The Python source with its helpers, or the IR or the PTX of a variant, by default the example's."""
        if form not in _SUFFIXES:
            raise UsageError(f"form={form!r} is unknown.", f"Use one of {list(_SUFFIXES)}.")
        if variant is not None and variant not in range(len(self.variants)):
            raise UsageError(f"{self.name!r} has no variant {variant!r}.", f"Use 0 to {len(self.variants) - 1}.")
        chosen = self.variant if variant is None else self.variants[variant]
        digest = self.spec.source if form == "triton" else chosen.binary.digest
        return self.bundle.file(kernel_file(digest, _SUFFIXES[form])).read_text(encoding="utf-8")

    def get_host_source(self, backend: str | None = None) -> str:
        """The generated C++ of the library that holds this launch."""
        return host_source(self.bundle, backend)

    def get_tuner_result(self) -> Tuning | None:
        """What `triton.autotune` chose at the example, or None if there is none. `launch.tunings` has all sizes."""
        return next(iter(self.launch.tunings), None)

    def to_dict(self) -> dict[str, Any]:
        """All but the sources, as JSON data."""
        plain = ("number", "name", "origin", "lines", "is_dynamic", "grid", "out_idx", "registers", "shared_bytes")
        return {name: getattr(self, name) for name in plain} | {
            "node": self.launch.node,
            "params": [dict(vars(param)) for param in self.params],
            "symbols": [dict(vars(size)) for size in self.symbols],
            "tunings": [dict(vars(tuning)) for tuning in self.launch.tunings],
            "variants": [
                {
                    "guard": "any size" if v.guard == TRUE else str(v.guard),
                    "grid": format_shape(v.grid),
                    "constants": v.constants,
                }
                | {name: getattr(v.binary, name) for name in ("arch", "threads", "registers", "shared_bytes")}
                for v in self.variants
            ],
        }

    def __repr__(self) -> str:
        return f"Kernel({self.number}, {self.name!r} at {self.origin}, grid={self.grid})"

    def _is_used(self, buffer: int) -> bool:
        return any(param.buffer == buffer for variant in self.variants for param in variant.params)

    def _describe(self, param: Param) -> Parameter:
        if param.kind == "scalar" or param.buffer is None:
            return Parameter(param.name, "scalar" if param.kind == "scalar" else "null", param.type, str(param.value))
        buffer = self.spec.buffers[param.buffer]
        role: Role = "input" if buffer.writes is None else "output" if buffer.reads is None else "inout"
        kind = f"*{param.type}" if param.kind == "pointer" else f"tensor map of {param.type}"
        return Parameter(param.name, role, kind, str(param.value), format_shape(buffer.shape))


def host_source(bundle: Bundle, backend: str | None) -> str:
    """The generated C++ of a bundle's plugin library, which a backend keeps beside it."""
    backends = list(bundle.manifest.backends) if backend is None else [backend]
    for library in (library for each in backends for library in bundle.built(each).libraries):
        if (source := f"{library.removesuffix('.so')}.cpp") in bundle.manifest.files:
            return bundle.file(source).read_text(encoding="utf-8")
    raise UsageError(f"{bundle.manifest.name!r} holds no generated C++ for {backends}.", "Name another backend.")
