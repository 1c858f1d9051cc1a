"""Keeps a model's precision where TensorRT has no strongly typed networks (8.6)."""

from __future__ import annotations

from typing import Any

import numpy as np


def keep_precision(trt: Any, network: Any, config: Any, *, generated: bool) -> set[str]:
    """Float16 needs a flag that would let every layer use it. So the float32 layers are pinned.

    Float16 products must accumulate in float32, which no stock float16 kernel promises. If `generated`, a matmul
    asks for a float32 result, which only the kernels that TensorRT generates at its highest level give. Otherwise
    it computes in float32. Gives the products' names, since TF32 holds their operands exactly.
    """
    kinds = trt.LayerType
    halves: set[str] = set()
    wide, products = [], []
    for layer in map(network.get_layer, range(network.num_layers)):
        inputs = [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        halves.update(tensor.name for tensor in (*inputs, *outputs) if tensor.dtype == trt.float16)
        converts = layer.type == kinds.IDENTITY and (layer.output_type_is_set(0) or inputs[0].dtype != outputs[0].dtype)
        if converts or layer.type in (kinds.CAST, kinds.PLUGIN_V2, kinds.SHAPE):
            continue
        # The network reports float32 for some tensors that the model has as float16.
        if any(tensor.name in halves for tensor in (*inputs, *outputs)) or _holds_halves(trt, layer):
            halves.update(tensor.name for tensor in outputs if tensor.dtype == trt.float32)
            if layer.type in (kinds.MATRIX_MULTIPLY, kinds.CONVOLUTION):
                products.append(layer)
        elif any(tensor.dtype == trt.float32 for tensor in (*inputs, *outputs)):
            wide.append(layer)
    if not halves:
        return set()
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in wide:
        layer.precision = trt.float32
        for index in range(layer.num_outputs):
            if layer.get_output(index).dtype == trt.float32:
                layer.set_output_type(index, trt.float32)
    for layer in products:
        if generated and layer.type == kinds.MATRIX_MULTIPLY and not layer.get_output(0).is_network_output:
            layer.precision, config.builder_optimization_level = trt.float16, 5
            layer.set_output_type(0, trt.float32)
        else:
            layer.precision = trt.float32
    return {layer.name for layer in products}


def _holds_halves(trt: Any, layer: Any) -> bool:
    if layer.type != trt.LayerType.CONSTANT or layer.get_output(0).dtype != trt.float32:
        return False
    layer.__class__ = trt.IConstantLayer  # The bindings' way to downcast.
    return isinstance(layer.weights, np.ndarray) and layer.weights.dtype == np.float16
