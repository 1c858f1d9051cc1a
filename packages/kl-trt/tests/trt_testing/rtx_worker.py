"""TensorRT-RTX builds engines with no GPU, through the Python interface of TensorRT 10 and 11.

BUNDLE...   builds each graph of each bundle, and prints for each a line of JSON: the outcome, and the builder's set-up
"""

import json
import sys
from pathlib import Path

import tensorrt_rtx_bindings as trt

from kl_core import BuildError, Bundle, cache_dir
from kl_trt._api import V3
from kl_trt._engine import builder
from kl_trt._engine.parts import Parts

seen, configure = {}, builder._configure


def configure_for_a_named_gpu(trt, network, config, *rest):
    configure(trt, network, config, *rest)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    seen["tf32"] = config.get_flag(trt.BuilderFlag.TF32)
    seen["aliasing"] = config.get_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03)


def build(bundle):
    parts = Parts.of(bundle, V3)
    library = parts.library and bundle.file(parts.library)
    for graphs in filter(None, (parts.portable, parts.own)):
        graph, own = bundle.file(graphs.plain), graphs is parts.own
        source = builder.EngineSource(bundle.path, graph, bundle.manifest, library, parts.namespace, own)
        try:
            engine = builder.serialized_engine(trt, source, parts.profile, cache_dir() / "timings.cache")
        except BuildError as error:
            yield {"error": error.cause, "remedy": error.remedy}
        else:
            yield {**seen, "bytes": len(memoryview(engine))}


if __name__ == "__main__":
    builder._configure = configure_for_a_named_gpu
    for path in sys.argv[1:]:
        for graph in Bundle.open(Path(path)).graphs():
            for found in build(graph):
                print(json.dumps({"path": path, "name": graph.manifest.name, **found}), flush=True)
