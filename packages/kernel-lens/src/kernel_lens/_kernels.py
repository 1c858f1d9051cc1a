"""What a bundle knows about each launch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from kl_core import (
    TRUE,
    Buffer,
    Bundle,
    Expr,
    KernelSpec,
    Launch,
    Param,
    Tuning,
    UsageError,
    Variant,
    format_shape,
    kernel_file,
)

Role = Literal["input", "output", "inout", "scalar", "null"]

_SUFFIXES = {"triton": "py", "ttir": "ttir", "ptx": "ptx"}


@dataclass(frozen=True)
class Parameter:
    """A run-time parameter of a kernel.

    For a scalar, `value` is its formula. For a pointer, it is the offset in bytes into a buffer of this `shape`.
    """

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
    """One launch of a kernel in a bundle.

    `params`, `grid`, `registers` and `shared_bytes` are those of the `variant` that runs at the example's sizes.
    """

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
        """The dynamic sizes that the launch reads, each from an expression such as `(x.shape[0] - 1) // 2`."""
        sizes = []
        for symbol, source in zip(self.spec.domain.symbols, self.spec.sources, strict=True):
            read_from = f"{self.spec.buffers[source.tensor].name}.shape[{source.axis}]"
            if source.offset > 0:
                read_from = f"({read_from} - {source.offset})"
            elif source.offset < 0:
                read_from = f"({read_from} + {-source.offset})"
            if source.scale > 1:
                read_from += f" // {source.scale}"
            sizes.append(Size(symbol.name, symbol.low, symbol.high, read_from))
        return sizes

    @property
    def is_dynamic(self) -> bool:
        """Whether its grid, an argument, a buffer's shape or the choice of variant follows a size."""
        expressions: list[Expr] = []
        for at, buffer in enumerate(self.spec.buffers):
            if self._is_used(at):
                expressions.extend(buffer.shape)
        for variant in self.variants:
            expressions.extend(variant.expressions())
        return any(expression.symbols for expression in expressions)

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
            "variants": [_variant_to_dict(variant) for variant in self.variants],
        }

    def __repr__(self) -> str:
        return f"Kernel({self.number}, {self.name!r} at {self.origin}, grid={self.grid})"

    def _is_used(self, buffer: int) -> bool:
        return any(param.buffer == buffer for variant in self.variants for param in variant.params)

    def _describe(self, param: Param) -> Parameter:
        if param.kind == "scalar":
            return Parameter(param.name, "scalar", param.type, str(param.value))
        if param.buffer is None:
            return Parameter(param.name, "null", param.type, str(param.value))
        buffer = self.spec.buffers[param.buffer]
        kind = f"*{param.type}" if param.kind == "pointer" else f"tensor map of {param.type}"
        return Parameter(param.name, _role_of(buffer), kind, str(param.value), format_shape(buffer.shape))


def _role_of(buffer: Buffer) -> Role:
    if buffer.writes is None:
        return "input"
    if buffer.reads is None:
        return "output"
    return "inout"


def _variant_to_dict(variant: Variant) -> dict[str, Any]:
    return {
        "guard": "any size" if variant.guard == TRUE else str(variant.guard),
        "grid": format_shape(variant.grid),
        "constants": variant.constants,
        "arch": variant.binary.arch,
        "threads": variant.binary.threads,
        "registers": variant.binary.registers,
        "shared_bytes": variant.binary.shared_bytes,
    }


def host_source(bundle: Bundle, backend: str | None) -> str:
    """The generated C++ of a bundle's plugin library, which a backend keeps beside it."""
    backends = list(bundle.manifest.backends) if backend is None else [backend]
    for name in backends:
        for library in bundle.built(name).libraries:
            source = f"{library.removesuffix('.so')}.cpp"
            if source in bundle.manifest.files:
                return bundle.file(source).read_text(encoding="utf-8")
    raise UsageError(f"{bundle.manifest.name!r} holds no generated C++ for {backends}.", "Name another backend.")
