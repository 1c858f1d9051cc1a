"""Bundles around small ONNX graphs, and a stand-in for an engine."""

import dataclasses

import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import kl_core
from kl_core import (
    DTYPES,
    BuildRequest,
    Bundle,
    Domain,
    Expr,
    Manifest,
    Signature,
    SizeSource,
    Symbol,
    TensorInfo,
    Tree,
)
from kl_trt import TrtBackend

NAMES = {dtype.onnx: name for name, dtype in DTYPES.items()}


def bundle_of(text, folder, plugin_api="auto", high=64, kernels=(), launches=(), here=False, **changes):
    """`text` is a graph in ONNX's own syntax, whose inputs may use the size n."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "kernel_lens": 1]> model {text}')
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / kl_core.WEIGHTS).touch()
    onnx.helper.set_model_props(model, kl_core.dimensions_as_metadata({"n": Expr.of("n")}))
    onnx.save(model, folder / kl_core.GRAPH)
    inputs, results = ([_info(value) for value in side] for side in (model.graph.input, model.graph.output))
    places = [(at, info.shape.index(Expr.of("n"))) for at, info in enumerate(inputs) if Expr.of("n") in info.shape]
    sources = tuple(SizeSource("n", *place) for place in places[:1])
    args, returns = (Tree("tuple", children=tuple(Tree("tensor", i) for i in range(len(s)))) for s in (inputs, results))
    signature = Signature(
        *(tuple(inputs), tuple(results), args, Tree("dict"), returns, {"n": 5} if sources else {}),
        domain=Domain((Symbol("n", 1, high),) if sources else ()),
        sources=sources,
    )
    manifest = Manifest("sample", signature, tuple(kernels), tuple(launches), ("sm_90",), **changes)
    for binary in manifest.binaries:
        (folder / "kernels").mkdir(exist_ok=True)
        (folder / kl_core.kernel_file(binary.digest, "cubin")).write_bytes(b"not runnable")
    request = BuildRequest(folder, folder / "tensorrt", manifest, here, options={"plugin_api": plugin_api})
    record = TrtBackend().build(request)
    return Bundle.seal(folder, dataclasses.replace(manifest, backends={"tensorrt": record}))


def _info(value):
    tensor = value.type.tensor_type
    shape = tuple(Expr.of(dim.dim_param or dim.dim_value) for dim in tensor.shape.dim)
    return TensorInfo(value.name, value.name, NAMES[tensor.elem_type], shape)


def setting(bundle, api, name):
    return bundle.built("tensorrt").settings[f"{api}.{name}"]


def stored_graph(bundle, api, which="graph"):
    model = onnx.load(bundle.file(setting(bundle, api, which)), load_external_data=False)
    onnx.load_external_data_for_model(model, str(bundle.path))
    return model


def attributes_of(node):
    return {attribute.name: attribute.s.decode() for attribute in node.attribute}


def evaluate(model, arrays, host=None):
    """ONNX's reference implementation runs the standard nodes, and `host` the plugins."""

    def launch(self, *inputs, **_):
        return tuple(host.run(self.onnx_node.op_type, attributes_of(self.onnx_node), inputs))

    op_types = {node.op_type for node in model.graph.node if node.domain == kl_core.ONNX_DOMAIN}
    ops = [type(name, (OpRun,), {"op_domain": kl_core.ONNX_DOMAIN, "_run": launch}) for name in op_types]
    feeds = {value.name: array for value, array in zip(model.graph.input, arrays, strict=True)}
    return ReferenceEvaluator(model, new_ops=ops).run(None, feeds)
