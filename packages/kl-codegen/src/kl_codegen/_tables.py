"""`KernelSpec`s as the tables of `kl_tables.h`."""

from __future__ import annotations

from collections.abc import Sequence

from kl_codegen._printer import cpp_expr, cpp_string
from kl_core import DTYPES, Binary, BuildError, Expr, KernelSpec, Param, Variant, arch_number

MAX_SYMBOLS = 32
MAX_BUFFERS = 128
MAX_PARAMS = 512
MAX_TENSOR_MAPS = 32

_FLOAT_KINDS = {"fp16": "kHalf", "bf16": "kBFloat", "fp32": "kFloat", "fp64": "kDouble"}


def tables_source(specs: Sequence[KernelSpec]) -> str:
    """C++ that defines `kOps`, a null-terminated array of `const kl::Op*`, and `kOpCount`.

    It takes each cubin from the file `<digest>.cubin`.
    """
    tables = _Tables()
    ops = [tables.op(spec) for spec in specs]
    return "\n".join(
        [
            '#include "kl_runtime.h"\n',
            *tables.lines,
            f"static const kl::Op* const kOps[] = {{{''.join(f'&{op}, ' for op in ops)}nullptr}};",
            f"constexpr int kOpCount = {len(ops)};\n",
        ]
    )


def _row(*cells: object) -> str:
    """A C++ initialiser list, such as `{1, true}`."""
    texts = [str(cell).lower() if isinstance(cell, bool) else str(cell) for cell in cells]
    return "{" + ", ".join(texts) + "}"


def _position(index: int | None) -> int:
    return -1 if index is None else index


def _kind_of(param: Param) -> str:
    """The member of `kl::Kind` for a parameter."""
    if param.tensor_map is not None:
        return "kTensorMap"
    if param.fault_word:
        return "kFaultWord"
    if param.kind == "pointer":
        return "kPointer"
    return _FLOAT_KINDS.get(param.type, "kInteger")


def _require(spec: KernelSpec, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise BuildError(
            f"Kernel {spec.name!r} has {count} {what}, and the limit is {limit}.",
            f"Launch it with fewer {what}.",
        )


class _Tables:
    """Collects C++ definitions in `lines`. Equal definitions are emitted once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._symbols: list[str] = []

    def _define(self, kind: str, stem: str, rest: str) -> str:
        """Emit `<kind> <name><rest>` unless it is there already, and give the name, which starts with `stem`."""
        if (kind, rest) not in self._names:
            name = f"{stem}_{len(self._names)}"
            self._names[kind, rest] = name
            self.lines.append(f"{kind} {name}{rest}")
        return self._names[kind, rest]

    def _array(self, kind: str, rows: list[str]) -> str:
        """Define an array of `rows`, and give the two cells that refer to it: its name and its length."""
        if not rows:
            return "nullptr, 0"
        body = "".join(f"  {row},\n" for row in rows)
        name = self._define(f"static const kl::{kind}", f"{kind.lower()}s", f"[] = {{\n{body}}};")
        return f"{name}, {len(rows)}"

    def _scalar(self, stem: str, expr: Expr) -> str:
        """Define a function of the sizes that returns the integer `expr`, and give its name."""
        rest = f"(kl::Math& m, const kl::Int* s) {{ return {cpp_expr(expr, self._symbols)}; }}"
        return self._define("static kl::Int", stem, rest)

    def _values(self, stem: str, values: list[tuple[Expr, bool]]) -> str:
        """Define a function of the sizes that fills `out`. Each value is an expression and whether it is a float."""
        body = ""
        for index, (expr, as_float) in enumerate(values):
            member = "f" if as_float else "i"
            body += f"  out[{index}].{member} = {cpp_expr(expr, self._symbols, as_float=as_float)};\n"
        return self._define("static void", stem, f"(kl::Math& m, const kl::Int* s, kl::Value* out) {{\n{body}}}")

    def op(self, spec: KernelSpec) -> str:
        _require(spec, len(spec.domain.symbols), MAX_SYMBOLS, "dynamic sizes")
        _require(spec, len(spec.buffers), MAX_BUFFERS, "tensors")
        self.lines.append(f"// {spec.op_type}")
        self._symbols = [symbol.name for symbol in spec.domain.symbols]
        symbols = [
            _row(cpp_string(s.name), s.low, s.high, spec.buffers[at.tensor].reads, at.axis, at.scale, at.offset)
            for s, at in zip(spec.domain.symbols, spec.sources, strict=True)
        ]
        conditions = [
            _row(self._scalar("holds", c.holds), cpp_string(f"the code at {c.origin} needs {c.holds}"))
            for c in spec.domain.conditions
        ]
        buffers = [
            _row(
                cpp_string(buffer.name),
                DTYPES[buffer.dtype].onnx,
                DTYPES[buffer.dtype].itemsize,
                len(buffer.shape),
                _position(buffer.reads),
                _position(buffer.writes),
            )
            for buffer in spec.buffers
        ]
        row = _row(
            cpp_string(spec.name),
            cpp_string(spec.op_type),
            self._array("Symbol", symbols),
            self._array("Condition", conditions),
            self._array("Buffer", buffers),
            len(spec.inputs),
            len(spec.outputs),
            self._values("shapes", [(dim, False) for buffer in spec.buffers for dim in buffer.shape]),
            self._scalar("scratch", spec.scratch) if spec.scratch else "nullptr",
            self._array("Variant", [self._variant(spec, variant) for variant in spec.variants]),
        )
        return self._define("static const kl::Op", "op", f" = {row};\n")

    def _variant(self, spec: KernelSpec, variant: Variant) -> str:
        _require(spec, len(variant.params), MAX_PARAMS, "parameters")
        _require(spec, sum(p.kind == "tensor_map" for p in variant.params), MAX_TENSOR_MAPS, "descriptors")
        values = [(extent, False) for extent in variant.grid]
        for param in variant.params:
            values.append((param.value, param.kind == "scalar" and param.type in _FLOAT_KINDS))
            if param.tensor_map is not None:
                values += [(size, False) for size in (*param.tensor_map.shape, *param.tensor_map.strides)]
        return _row(
            self._scalar("guard", variant.guard),
            self._values("values", values),
            self._array("Param", [self._param(param) for param in variant.params]),
            f"&{self._binary(variant.binary)}",
            cpp_string(", ".join(f"{name}={value}" for name, value in variant.constants.items())),
        )

    def _param(self, param: Param) -> str:
        map_address = "nullptr"
        if (m := param.tensor_map) is not None:
            row = _row(m.element_type, m.element_bytes, m.swizzle, len(m.box), _row(*m.box), m.nan_fill)
            map_address = "&" + self._define("static const kl::TensorMap", "map", f" = {row};")
        kind = f"kl::Kind::{_kind_of(param)}"
        return _row(cpp_string(param.name), kind, param.size, _position(param.buffer), param.aligned, map_address)

    def _binary(self, binary: Binary) -> str:
        image = self._define("KL_CUBIN(", "cubin", f', "{binary.digest}.cubin")')
        row = _row(
            image,
            cpp_string(binary.entry),
            arch_number(binary.arch),
            binary.threads,
            binary.shared_bytes,
            binary.ctas,
            binary.cooperative,
            binary.pdl,
            binary.scratch_bytes,
            "nullptr",
            0,
        )
        return self._define("static kl::Binary", "binary", f" = {row};")
