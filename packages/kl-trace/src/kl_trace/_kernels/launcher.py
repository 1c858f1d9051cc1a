"""Launches a variant through cuda-python, with no help from Triton or a plugin."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kl_core import KernelArguments, Param, Variant, cuda_call, cuda_driver, get_gpu, kernel_file, shape_at


class Launcher:
    """Loads and launches the variants of a bundle at one point of its range.

    `read` gives a file of the bundle. Launches go to torch's current stream.
    """

    def __init__(self, read: Callable[[str], bytes], device: torch.device, sizes: Mapping[str, int]) -> None:
        self._read = read
        self._device = device
        self._sizes = sizes
        self._gpu = get_gpu(device.index)
        self.arch = self._gpu.arch
        self._modules: dict[str, Any] = {}

    def close(self) -> None:
        with self._gpu.current():
            cuda_driver().cuCtxSynchronize()
            for module in self._modules.values():
                cuda_driver().cuModuleUnload(module)

    def prepare(self, variant: Variant, addresses: Sequence[int]) -> Callable[[], None]:
        """A function that makes the launch on these buffers."""
        binary = variant.binary
        driver = cuda_driver()
        x, y, z = shape_at(variant.grid, self._sizes)
        if not x * y * z:
            return lambda: None
        scratch = torch.empty(x * y * z * binary.ctas * binary.scratch_bytes, dtype=torch.uint8, device=self._device)
        with self._gpu.current():
            if binary.digest not in self._modules:
                image = self._read(kernel_file(binary.digest, "cubin"))
                self._modules[binary.digest] = cuda_call("cuModuleLoadData", image)
            function = cuda_call("cuModuleGetFunction", self._modules[binary.digest], binary.entry.encode())
            settings = driver.CUfunction_attribute
            shared = settings.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            cuda_call("cuFuncSetAttribute", function, shared, binary.shared_bytes)
            if binary.ctas > 8:
                large = settings.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                cuda_call("cuFuncSetAttribute", function, large, 1)
            values = [self._pack(param, addresses) for param in variant.params]
        arguments = KernelArguments([*values, struct.pack("<Q", scratch.data_ptr()), bytes(8)])
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = x * binary.ctas, y, z
        config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
        config.sharedMemBytes = binary.shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        if attributes := _attributes(variant):
            config.attrs, config.numAttrs = attributes, len(attributes)

        def launch(scratch: torch.Tensor = scratch) -> None:
            """The default argument keeps the scratch memory alive for as long as this function is."""
            with self._gpu.current():
                cuda_call("cuLaunchKernelEx", config, function, arguments.address, 0)

        return launch

    def _pack(self, param: Param, addresses: Sequence[int]) -> bytes:
        value = param.value.evaluate(self._sizes)
        if param.kind == "scalar":
            if "f" not in param.type:
                return struct.pack("<q", value)
            if param.type == "bf16":
                return struct.pack("<f", value)[2:]
            return np.array(value, f"<f{param.size}").tobytes()
        address = 0 if param.buffer is None else addresses[param.buffer] + int(value)
        if (layout := param.tensor_map) is None:
            return struct.pack("<Q", address)
        driver = cuda_driver()
        strides = [stride * layout.element_bytes for stride in shape_at(layout.strides[:-1], self._sizes)]
        encoded = cuda_call(
            "cuTensorMapEncodeTiled",
            driver.CUtensorMapDataType(layout.element_type),
            len(layout.box),
            address,
            [driver.cuuint64_t(size) for size in reversed(shape_at(layout.shape, self._sizes))],
            [driver.cuuint64_t(stride) for stride in reversed(strides or [16])],
            [driver.cuuint32_t(size) for size in reversed(layout.box)],
            [driver.cuuint32_t(1) for _ in layout.box],
            driver.CUtensorMapInterleave(0),
            driver.CUtensorMapSwizzle(layout.swizzle),
            driver.CUtensorMapL2promotion(2),
            driver.CUtensorMapFloatOOBfill(int(layout.nan_fill)),
        )
        return ctypes.string_at(encoded.getPtr(), param.size)


def _attributes(variant: Variant) -> list[Any]:
    driver = cuda_driver()
    attributes = []
    if variant.binary.cooperative:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    if variant.binary.ctas > 1:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster = attributes[-1].value.clusterDim
        cluster.x, cluster.y, cluster.z = variant.binary.ctas, 1, 1
    return attributes
