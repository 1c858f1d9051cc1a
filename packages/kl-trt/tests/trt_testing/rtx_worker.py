"""TensorRT-RTX parses and builds with no GPU, through the Python interface of TensorRT 10 and 11.

parse GRAPH...   prints the parser's errors for each graph
build BUNDLE     builds the engine of a bundle that has no plugins, and prints how the builder was set up
"""

import json
import sys
from pathlib import Path

import tensorrt_rtx_bindings as trt

from kl_core import BuildError, Bundle, cache_dir
from kl_trt._api import V3
from kl_trt._engine import builder as engine_builder
from kl_trt._engine.parts import Parts
from kl_trt._runtime import log_of


def parse(*graphs):
    logger, errors = log_of(trt).logger, {}
    builder = trt.Builder(logger)
    for graph in map(Path, graphs):
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, logger)
        if not parser.parse(graph.read_bytes(), str(graph)):
            errors[graph.name] = [str(parser.get_error(index)) for index in range(parser.num_errors)]
    return errors


def build(path):
    bundle, seen, configure = Bundle.open(Path(path)), {}, engine_builder._configure

    def watched(trt, network, config, *rest):
        configure(trt, network, config, *rest)
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        seen["tf32"] = config.get_flag(trt.BuilderFlag.TF32)
        seen["aliasing"] = config.get_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03)

    engine_builder._configure = watched
    parts = Parts.of(bundle, V3)
    source = engine_builder.Source(bundle.path, bundle.file(parts.graph), bundle.manifest, None, parts.namespace)
    try:
        engine = engine_builder.serialized_engine(trt, source, parts.profile, cache_dir() / "timings.cache")
    except BuildError as error:
        return {"error": str(error)}
    return {**seen, "bytes": len(memoryview(engine))}


if __name__ == "__main__":
    print(json.dumps({"parse": parse, "build": build}[sys.argv[1]](*sys.argv[2:])))
