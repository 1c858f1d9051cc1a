"""A spec, a manifest and a bundle that are made without the tracer. Their graph and cubin are not runnable."""

import dataclasses

import kl_core
from kl_core import (
    BackendRecord,
    Binary,
    Buffer,
    Bundle,
    Condition,
    Domain,
    Expr,
    KernelSpec,
    Launch,
    Manifest,
    Param,
    Signature,
    SizeSource,
    Symbol,
    TensorInfo,
    TensorMap,
    Tree,
    Tuning,
    Update,
    Variant,
)

AWKWARD_NAMES = [
    "two words",
    'it\'s "quoted"',
    "../../outside",
    "/absolute/path",
    "..",
    "line\nbreak\\",
    "*/ int main() {} /* %s%n ??/",
    "модель-模型-🙂",
    "nul\0byte",
    "lone\udcffsurrogate",
    "",
    "long" * 500,
]

CUBIN, SOURCE = "c" * 16, "5" * 16
N, ONE, ZERO = Expr.of("n"), Expr.of(1), Expr.of(0)
DOMAIN = Domain((Symbol("n", 1, 4096),), (Condition(Expr.call("ne", N, 13), "model.py:7"),))
SOURCES = (SizeSource("n", 0, 0),)


def spec(name="scale"):
    variant = Variant(
        guard=kl_core.TRUE,
        grid=(Expr.call("floordiv", Expr.call("add", N, 127), 128), ONE, ONE),
        params=(
            Param("x", "pointer", "float32", ZERO, 0, aligned=True),
            Param("y", "tensor_map", "float32", ZERO, 1, True, TensorMap(7, 4, 0, (128,), (N,), (ONE,), False)),
            Param("n", "scalar", "i32", N),
            Param("factor", "scalar", "fp32", Expr.call("float_pow", Expr.call("log2", N), 0.5)),
            Param("steps", "scalar", "i64", Expr.call("round", Expr.call("sqrt", N))),
        ),
        binary=Binary(CUBIN, "sm_90", "scale", threads=128, shared_bytes=0, driver=12040),
        constants={"BLOCK": "128"},
    )
    buffers = (Buffer("x", "float32", (N,), 0, None), Buffer("y", "float32", (N,), None, 0))
    return KernelSpec(name, "Scale", SOURCE, buffers, (variant,), DOMAIN, SOURCES)


def manifest(name="sample"):
    signature = Signature(
        inputs=(TensorInfo("x", "x", "float32", (N,)),),
        results=(TensorInfo("y", "output", "float32", (N,)),),
        args=Tree("tuple", children=(Tree("tensor", 0),)),
        kwargs=Tree("dict", children=(Tree("constant", 0.5),), keys=("gain",)),
        returns=Tree("tensor", 0),
        example={"n": 80},
        states=(TensorInfo("calls", "calls", "int64", ()),),
        updates=(Update("calls_next", 1, in_place=False),),
        domain=DOMAIN,
        sources=SOURCES,
    )
    launch = Launch("scale_0", "Scale", "model.py:9", (Tuning({"n": 80}, {"n": "80"}, {"BLOCK": "128"}, 0.01),))
    backends = {"onnx": BackendRecord(("onnx/libkl_ort_0.so",), {"setting": "value"})}
    return Manifest(name, signature, (spec(),), (launch,), ("sm_90",), producer={"by": "hand"}, backends=backends)


def two_methods():
    """What `seal` takes to make a bundle of two graphs."""
    return {"method": "first", "more_graphs": (dataclasses.replace(manifest(), method="second"),)}


def seal(folder, name="sample", weights=b"weights", **changes):
    described = dataclasses.replace(manifest(name), **changes)
    files = {
        kl_core.GRAPH: b"graph",
        kl_core.WEIGHTS: weights,
        kl_core.kernel_file(CUBIN, "cubin"): b"cubin",
        kl_core.kernel_file(SOURCE, "py"): b"source",
        kl_core.state_file(0): b"\1" * 8,
        **{path: b"\x7fELF" + path.encode() for built in described.backends.values() for path in built.libraries},
    }
    for number in range(1, len(described.graphs)):
        files |= {kl_core.graph_folder(number) + name: b"other" for name in (kl_core.GRAPH, "onnx/libkl_ort_0.so")}
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return Bundle.seal(folder, described)


def publish(name="sample", weights=b"weights", **changes):
    with kl_core.staging() as folder:
        return kl_core.publish(seal(folder, name, weights, **changes))


def weights_of(name_or_path):
    return kl_core.open_bundle(name_or_path).file(kl_core.WEIGHTS).read_bytes()
