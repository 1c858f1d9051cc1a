"""Replays each launch of an eager run from its spec alone, through cuda-python, and compares the bits."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path as Folder
from typing import Any

import numpy as np
import torch
from triton.runtime import Autotuner, JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kl_core import (
    DTYPES,
    KernelArguments,
    KernelSpec,
    Param,
    ValidationError,
    Variant,
    cuda_call,
    cuda_driver,
    get_gpu,
    kernel_file,
    logger,
    shape_at,
)
from kl_trace._capture.intercept import bind_arguments
from kl_trace._capture.tracer import Path, Tracer
from kl_trace._compat.patches import Patches
from kl_trace._ir.call import Call, Varying, map_arguments
from kl_trace._origin import origin_of
from kl_trace._verify.preserved import preserved

_REPORT = "Please report this with the model. validate=False skips the check."


def check_launches(
    tracer: Tracer, path: Path, specs: Mapping[int, KernelSpec], folder: Folder, exposed: Sequence[torch.Tensor]
) -> None:
    """`specs` are by position among the launches of `path`."""
    example, launches = tracer.example, path.tape.launches
    replayer = Replayer(folder, example.device, path.point)
    seen, tuning = 0, 0

    def bench(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal tuning
        tuning += 1
        try:
            return original(*args, **kwargs)
        finally:
            tuning -= 1

    def run(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal seen
        if kwargs["warmup"] or tuning:
            return original(kernel, *args, **kwargs)
        at, seen = seen, seen + 1
        arguments = bind_arguments(kernel, args, kwargs)
        storages = _storages(arguments)
        if at not in specs or not _is_same(launches[at].call, kernel, arguments, storages, specs[at], path.point):
            logger.info("Launch %d (%s) has no counterpart to replay", at, kernel.__name__)
            return original(kernel, *args, **kwargs)
        spec = specs[at]
        copies = [s if b.writes is None else s.clone() for s, b in zip(storages, spec.buffers, strict=False)]
        result = original(kernel, *args, **kwargs)
        variant = replayer.launch(spec, [copy.data_ptr() for copy in copies])
        unordered = "atomic_" in (folder / kernel_file(variant.binary.digest, "ttir")).read_text()
        for buffer, ours, theirs in zip(spec.buffers, copies, storages, strict=False):
            if buffer.writes is not None and not _agree(ours, theirs, buffer.dtype, unordered):
                raise ValidationError(
                    f"Launch {at}, of kernel {spec.name!r} at {launches[at].origin}, writes other values to "
                    f"{buffer.name} when it is made from its spec than when Triton makes it.",
                    f"Check the kernel for a race or a read past its tensors. If it has neither: {_REPORT}",
                )
        return result

    with preserved(example.module, exposed), Patches() as patches:
        patches.callback(replayer.close)
        patches.wrap(JITFunction, "run", run)
        patches.wrap(Autotuner, "_bench", bench)
        args, kwargs = example.arguments(example.resized([tensor.shape for tensor in example.tensors]))
        try:
            example.module(*args, **kwargs)
            torch.cuda.synchronize()
        except ValidationError:
            raise
        except Exception as error:
            raise ValidationError(
                f"Replaying the launches failed at {origin_of(error)} with {type(error).__name__}: {error}",
                f"Check that the model runs in PyTorch on this example. If it does: {_REPORT}",
            ) from error


def _storages(arguments: dict[str, Any]) -> list[torch.Tensor]:
    """The bytes of each storage that a launch is given, in the tracer's order."""
    found: dict[int, torch.Tensor] = {}

    def visit(value: Any) -> None:
        while isinstance(value, TensorDescriptor) or (
            hasattr(value, "data_ptr") and not isinstance(value, torch.Tensor)
        ):
            value = value.base
        if isinstance(value, torch.Tensor) and value.numel():
            memory = value.untyped_storage()
            found.setdefault(memory.data_ptr(), value.new_empty(0, dtype=torch.uint8).set_(memory))

    map_arguments(arguments, visit)
    return list(found.values())


def _is_same(
    call: Call,
    kernel: Any,
    arguments: dict[str, Any],
    storages: list[torch.Tensor],
    spec: KernelSpec,
    point: dict[str, int],
) -> bool:
    """A real operator may lay out its result otherwise than the traced one, and then the strides differ."""
    sizes = [DTYPES[b.dtype].itemsize * int(np.prod(shape_at(b.shape, point))) for b in spec.buffers]
    if kernel is not call.kernel or sizes[: len(storages)] != [storage.numel() for storage in storages]:
        return False
    traced = map_arguments(call.arguments, lambda v: v.value.evaluate(point) if isinstance(v, Varying) else v)
    return all(
        arguments[p.name] == traced[p.name] for p in kernel.params if not p.is_constexpr and type(traced[p.name]) is int
    )


def _agree(ours: torch.Tensor, theirs: torch.Tensor, dtype: str, unordered: bool) -> bool:
    if torch.equal(ours, theirs) or (unordered and not DTYPES[dtype].is_float):
        return True  # Integer atomics hand out slots in any order, so such results cannot be compared.
    if not unordered:
        return False
    left, right = (bits.view(getattr(torch, dtype)).double().nan_to_num(0, 0, 0) for bits in (ours, theirs))
    return bool((left - right).abs().max() <= 64 * torch.finfo(getattr(torch, dtype)).eps * right.abs().max())


class Replayer:
    """Launches specs with no help from Triton or the plugin."""

    def __init__(self, folder: Folder, device: torch.device, sizes: Mapping[str, int]) -> None:
        self._folder, self._device, self._sizes = folder, device, sizes
        self._gpu = get_gpu(device.index)
        self._modules: dict[str, Any] = {}

    def close(self) -> None:
        with self._gpu.current():
            cuda_driver().cuCtxSynchronize()
            for module in self._modules.values():
                cuda_driver().cuModuleUnload(module)

    def launch(self, spec: KernelSpec, addresses: Sequence[int]) -> Variant:
        variant = spec.select(self._gpu.arch, self._sizes)
        assert variant is not None
        binary, driver = variant.binary, cuda_driver()
        x, y, z = shape_at(variant.grid, self._sizes)
        if not x * y * z:
            return variant
        scratch = torch.empty(
            spec.scratch.integer(self._sizes) if spec.scratch else 0, dtype=torch.uint8, device=self._device
        )
        with self._gpu.current():
            if binary.digest not in self._modules:
                image = (self._folder / kernel_file(binary.digest, "cubin")).read_bytes()
                self._modules[binary.digest] = cuda_call("cuModuleLoadData", image)
            function = cuda_call("cuModuleGetFunction", self._modules[binary.digest], binary.entry.encode())
            settings = driver.CUfunction_attribute
            cuda_call(
                "cuFuncSetAttribute",
                function,
                settings.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                binary.shared_bytes,
            )
            if binary.ctas > 8:
                cuda_call(
                    "cuFuncSetAttribute", function, settings.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
                )
            values = [self._pack(param, addresses) for param in variant.params]
            arguments = KernelArguments([*values, struct.pack("<Q", scratch.data_ptr()), bytes(8)])
            config = driver.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = x * binary.ctas, y, z
            config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
            config.sharedMemBytes = binary.shared_bytes
            config.hStream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
            if attributes := _attributes(variant):
                config.attrs, config.numAttrs = attributes, len(attributes)
            cuda_call("cuLaunchKernelEx", config, function, arguments.address, 0)
        return variant

    def _pack(self, param: Param, addresses: Sequence[int]) -> bytes:
        value = param.value.evaluate(self._sizes)
        if param.kind == "scalar":
            if "f" not in param.type:
                return struct.pack("<q", value)
            return (
                struct.pack("<f", value)[2:] if param.type == "bf16" else np.array(value, f"<f{param.size}").tobytes()
            )
        address = 0 if param.buffer is None else addresses[param.buffer] + int(value)
        if (layout := param.tensor_map) is None:
            return struct.pack("<Q", address)
        driver = cuda_driver()
        strides = [stride * layout.element_bytes for stride in shape_at(layout.strides[:-1], self._sizes)]
        encoded = cuda_call(
            "cuTensorMapEncodeTiled",
            *(driver.CUtensorMapDataType(layout.element_type), len(layout.box), address),
            [driver.cuuint64_t(size) for size in reversed(shape_at(layout.shape, self._sizes))],
            [driver.cuuint64_t(stride) for stride in reversed(strides or [16])],
            [driver.cuuint32_t(size) for size in reversed(layout.box)],
            [driver.cuuint32_t(1) for _ in layout.box],
            *(driver.CUtensorMapInterleave(0), driver.CUtensorMapSwizzle(layout.swizzle)),
            *(driver.CUtensorMapL2promotion(2), driver.CUtensorMapFloatOOBfill(int(layout.nan_fill))),
        )
        return ctypes.string_at(encoded.getPtr(), param.size)


def _attributes(variant: Variant) -> list[Any]:
    driver, attributes = cuda_driver(), []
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
