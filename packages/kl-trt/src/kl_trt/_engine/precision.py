"""Keeps a model's precision where TensorRT has no strongly typed networks (8.6)."""

from __future__ import annotations

from typing import Any

import numpy as np

from kl_trt._api import HALVES_MARK


def keep_precision(trt: Any, network: Any, config: Any) -> set[str]:
    """Pin layers to float32, since the flag that a float16 model needs would let every layer use float16.

    It pins the float32 layers, and the float16 products, which would otherwise be free to accumulate in float16.
    Asking such a product for a float32 result is not enough: the builder still picks kernels that add in float16.

    Returns the names of those products. TF32 holds their operands exactly.
    """
    kinds = trt.LayerType
    halves: set[str] = set()
    wide = []
    products = []
    for layer in map(network.get_layer, range(network.num_layers)):
        inputs = [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        halves.update(tensor.name for tensor in (*inputs, *outputs) if tensor.dtype == trt.float16)
        if layer.type == kinds.PLUGIN_V2 and HALVES_MARK in layer.name:  # The network takes all these for float32.
            marks = layer.name.rpartition(HALVES_MARK)[2]
            halves.update(tensor.name for tensor, mark in zip(outputs, marks, strict=False) if mark == "1")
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
        layer.precision = trt.float32
    return {layer.name for layer in products}


def _holds_halves(trt: Any, layer: Any) -> bool:
    if layer.type != trt.LayerType.CONSTANT or layer.get_output(0).dtype != trt.float32:
        return False
    layer.__class__ = trt.IConstantLayer  # The bindings' way to downcast.
    return isinstance(layer.weights, np.ndarray) and layer.weights.dtype == np.float16
