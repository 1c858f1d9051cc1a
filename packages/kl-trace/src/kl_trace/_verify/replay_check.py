"""Replays each launch of an eager run from its spec alone, through cuda-python, and compares the bits."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kl_core import (
    DTYPES,
    KernelSpec,
    ValidationError,
    is_out_of_memory,
    kernel_file,
    logger,
    shape_at,
)
from kl_trace._capture.intercept import adopt_config, bind_arguments
from kl_trace._capture.real_runs import preserved, run_at
from kl_trace._capture.tracer import ExecutionPath, Tracer
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.triton_api import Autotuner, JITFunction
from kl_trace._example.origin import origin, origin_of
from kl_trace._interpreter.memory import storages_of
from kl_trace._ir.call import KernelCall, Varying, identify, map_arguments
from kl_trace._kernels.launcher import Launcher

_REPORT = "Please report this with the model. validate=False (--no-validate) skips the check."


def check_launches(
    tracer: Tracer, path: ExecutionPath, specs: Mapping[int, KernelSpec], folder: Path, exposed: Sequence[torch.Tensor]
) -> None:
    """Raise unless each launch, made from its spec, writes what Triton's own launch does.

    `specs` are by position among the launches of `path`. It warns of those that it could not compare.
    """
    example = tracer.example
    counterparts = Counterparts(path, specs)
    launcher = Launcher(lambda name: (folder / name).read_bytes(), example.device, path.point)

    def run(original: Callable[..., Any], kernel: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        at = None if kwargs["warmup"] else counterparts.claim(kernel, bind_arguments(kernel, args, kwargs))
        if at is None:
            return original(kernel, *args, **kwargs)
        spec = specs[at]
        storages = storages_of(bind_arguments(kernel, args, kwargs))
        # A kernel may write pinned memory, whose clone it could not reach. So each copy is on the GPU.
        copies = [
            storage if buffer.writes is None else storage.to(example.device, copy=True)
            for storage, buffer in zip(storages, spec.buffers, strict=False)
        ]
        result = original(kernel, *args, **kwargs)
        variant = spec.select(launcher.arch, path.point)
        assert variant is not None
        launcher.prepare(variant, [copy.data_ptr() for copy in copies])()
        unordered = "atomic_" in (folder / kernel_file(variant.binary.digest, "ttir")).read_text()
        for buffer, ours, theirs in zip(spec.buffers, copies, storages, strict=False):
            if buffer.writes is not None and not _agree(ours, theirs.to(ours.device), buffer.dtype, unordered):
                raise ValidationError(
                    f"Launch {at}, of kernel {spec.name!r} at {path.tape.launches[at].origin}, writes other values to "
                    f"{buffer.name} when the compiled model makes it than when Triton does.",
                    f"Check the kernel for a race or a read past its tensors. If it has neither: {_REPORT}",
                )
        return result

    with preserved(example.module, exposed), Patches() as patches:
        patches.callback(launcher.close)
        patches.wrap(targets.LAUNCH, run)
        _use_traced_configs(patches, path)
        try:
            run_at(example, tracer.declaration.at(path.point))
            torch.cuda.synchronize()
        except ValidationError:
            raise
        except Exception as error:
            failure = f"failed at {origin_of(error)} with {type(error).__name__}: {error}"
            if not (example.is_made_up or is_out_of_memory(error)):
                raise ValidationError(
                    f"Running the module to check its launches {failure}",
                    f"Check that the model runs in PyTorch on this example. If it does: {_REPORT}",
                ) from error
            counterparts.report(f"At the sizes {path.point}, the module {failure}")
        else:
            counterparts.report(
                "In PyTorch, the module makes them in another way, or not at all. "
                "The model's results are still compared."
            )


def _use_traced_configs(patches: Patches, path: ExecutionPath) -> None:
    """Make each autotuner take the config of the trace, since another config may sum in another order.

    Left alone it might choose another: the traced config fits every arch, so it need not be the fastest on this GPU.
    """
    choices = (choice for launch in path.tape.launches for choice in launch.call.choices)
    configs = {(choice.tuner, choice.ordinal): choice.config for choice in choices}
    calls: collections.Counter[Autotuner] = collections.Counter()

    def run(original: Callable[..., Any], tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        config = configs.get((tuner, calls[tuner]))
        calls[tuner] += 1
        if config is None:
            return original(tuner, *args, **kwargs)
        adopt_config(patches, tuner, config, args, kwargs)
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    for target in set(targets.tuner_runs()):
        patches.wrap(target, run)


class Counterparts:
    """Pairs the launches of an eager run with those of a trace.

    The run may make more. PyTorch answers some of its own operators with Triton launches, and the trace has only
    the operator. So each kernel's launches are paired in their own order, whatever is launched between them.
    """

    def __init__(self, path: ExecutionPath, specs: Mapping[int, KernelSpec]) -> None:
        self._launches = path.tape.launches
        self._point = path.point
        self._specs = specs
        self._unpaired = set(specs)
        self._waiting: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
        for at, launch in enumerate(self._launches):
            self._waiting[identify(launch.call.kernel)].append(at)

    def claim(self, kernel: JITFunction, arguments: dict[str, Any]) -> int | None:
        """The position of the traced launch whose spec can stand for the launch that is being made, if any."""
        waiting = self._waiting[identify(kernel)]
        if not waiting:
            return None
        at = waiting[0]
        launch = self._launches[at]
        if at in self._specs and _is_same(launch.call, arguments, self._specs[at], self._point):
            self._unpaired.remove(at)
            return waiting.popleft()
        if launch.origin == origin():  # It is that launch, but its spec cannot be replayed on these arguments.
            waiting.popleft()
        return None

    def report(self, reason: str) -> None:
        """Warn of the specs that no launch has claimed."""
        if self._unpaired:
            first = self._launches[min(self._unpaired)]
            logger.warning(
                "%d of %d launches were not compared with Triton's own, such as that of %r at %s. %s",
                len(self._unpaired),
                len(self._specs),
                first.call.name,
                first.origin,
                reason,
            )


def _is_same(call: KernelCall, arguments: dict[str, Any], spec: KernelSpec, point: dict[str, int]) -> bool:
    """Whether a real launch has the storage sizes and the integer arguments of the traced `call`.

    They differ if a real operator lays out its result otherwise than the traced one did, since strides are arguments.
    """
    sizes = [DTYPES[b.dtype].itemsize * int(np.prod(shape_at(b.shape, point))) for b in spec.buffers]
    storages = storages_of(arguments)
    if sizes[: len(storages)] != [storage.numel() for storage in storages]:
        return False
    traced = map_arguments(call.arguments, lambda v: v.value.evaluate(point) if isinstance(v, Varying) else v)
    return all(
        arguments[p.name] == traced[p.name]
        for p in call.kernel.params
        if not p.is_constexpr and type(traced[p.name]) is int
    )


def _agree(ours: torch.Tensor, theirs: torch.Tensor, dtype: str, unordered: bool) -> bool:
    """Whether two buffers of bytes agree. `unordered` says that the kernel has atomics, so floats may round apart."""
    if torch.equal(ours, theirs):
        return True
    if not unordered:
        return False
    if not DTYPES[dtype].is_float:
        return True  # Integer atomics hand out slots in any order, so such results cannot be compared.
    left, right = (bits.view(getattr(torch, dtype)).double().nan_to_num(0, 0, 0) for bits in (ours, theirs))
    return bool((left - right).abs().max() <= 64 * torch.finfo(getattr(torch, dtype)).eps * right.abs().max())
