"""The launches of an eager run: counted, shown to a watcher, and made by Triton or by its interpreter."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kl_core import Bundle, Expr, Manifest
from kl_trace._capture.intercept import Launches, _Handle, adopt_config, bind_arguments, pruned_configs
from kl_trace._capture.stand_ins import tensor_behind
from kl_trace._compat import interpreter
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import real_tensors
from kl_trace._compat.triton_api import Autotuner, Config, JITFunction, MockTensor, TensorDescriptor, mangle_type, tl
from kl_trace._example.example import dtype_name
from kl_trace._example.origin import origin
from kl_trace._interpreter.kernel import InterpretedKernel
from kl_trace._interpreter.memory import storages_of
from kl_trace._ir.call import KernelCall, Pointer, map_arguments
from kl_trace._kernels.compiler import Compiler

Watch = Callable[[int, bool, list[torch.Tensor]], None]
"""A callback before and after each launch. It gets the launch's number, whether it is done, and its storages' bytes."""


class KnownLaunch(NamedTuple):
    """A launch of the bundle: the names that its kernel may go by, and the constants of its variant."""

    names: frozenset[str]
    constants: Mapping[str, str]


def known_launches(bundle: Bundle, arch: str, sizes: Mapping[str, int]) -> dict[int, KnownLaunch]:
    """The launches that a call of these sizes makes, by number.

    The values that the host will read are not known yet, so several later stages may take these sizes. Where they
    give one number to different launches, the stage that the example runs wins.
    """
    known: dict[int, KnownLaunch] = {}
    for graph in (bundle, *bundle.later_stages):
        domain = graph.manifest.signature.domain
        decided = [condition.holds for condition in domain.conditions if condition.holds.symbols <= sizes.keys()]
        if all(holds.evaluate(sizes) for holds in decided):
            known = _launches_of(graph.manifest, arch, {**graph.manifest.signature.example, **sizes}) | known
    return known


def _launches_of(manifest: Manifest, arch: str, sizes: Mapping[str, int]) -> dict[int, KnownLaunch]:
    by_type = {}
    for spec in manifest.kernels:
        if (variant := spec.select(arch, sizes)) is not None:
            # A branch on sizes may launch another kernel than the one that the spec is named after.
            by_type[spec.op_type] = KnownLaunch(frozenset({spec.name, variant.binary.entry}), variant.constants)
    return {launch.number: by_type[launch.op_type] for launch in manifest.launches if launch.op_type in by_type}


class EagerLaunches(Launches):
    """Makes the launches of an eager run, and shows them to `watch`.

    With a `compiler`, kernels run in Triton's interpreter. The compiler then serves host code that looks at a compiled
    kernel, for example at its registers.

    Nothing is tuned. An autotuner takes the config that agrees with the bundle's launch, which `known` has by its
    number. That saves the timing runs, and keeps the order of the kernel's sums.

    A launch gets no number if its kernel is not that of the bundle's next launch. PyTorch makes such launches inside
    its own operators.
    """

    def __init__(self, known: Mapping[int, KnownLaunch], compiler: Compiler | None, watch: Watch | None) -> None:
        self._known = known
        self._for_host = compiler
        self._watch = watch
        self._number = 0

    def _run_tuner(self, patches: Patches, _: Any, tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        wanted = self._known[self._number].constants if self._number in self._known else {}
        last = getattr(tuner, "best_config", None)

        def misfit(config: Config) -> tuple[int, bool]:
            settings = config.all_kwargs().items()
            differing = [name for name, value in settings if name in wanted and wanted[name] != str(value)]
            return len(differing), config is not last

        config = min(pruned_configs(tuner, args, kwargs), key=misfit)
        adopt_config(patches, tuner, config, args, kwargs)
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    def _run_compiled(self, original: Callable[..., Any], compiled: Any, grid: Any) -> Callable[..., None]:
        if self._for_host is not None:
            return super()._run_compiled(original, compiled, grid)

        def launch(*args: Any, **kwargs: Any) -> None:
            with self._launching(compiled.name, {"arguments": args}):
                original(compiled, grid)(*args, **kwargs)

        return launch

    def _run(
        self, original: Callable[..., Any], kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> Any:
        arguments = bind_arguments(kernel, args, kwargs)
        options = {name: value for name, value in kwargs.items() if name not in arguments}
        with contextlib.nullcontext() if warmup else self._launching(kernel.__name__, arguments):
            if self._for_host is None:
                return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            for hook in kernel.pre_run_hooks:
                hook(*args, **kwargs)
            if not warmup:
                given = grid(arguments) if callable(grid) else grid
                extents = (*given, 1, 1)[:3]
                with real_tensors():
                    _FromArguments(kernel, arguments).run([int(extent) for extent in extents])
        constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}
        return _Handle(kernel, options | constants, functools.partial(self._compile, kernel, arguments, options))

    def _compile(self, kernel: JITFunction, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
        def plain(value: Any) -> Any:
            if not hasattr(value, "data_ptr"):
                return value
            dtype = dtype_name((value if isinstance(value, MockTensor) else tensor_behind(value)).dtype)
            return Pointer(0, Expr.of(value.data_ptr() % 16), dtype, value.dtype)

        assert self._for_host is not None
        one = Expr.of(1)
        with real_tensors():
            call = KernelCall(kernel, map_arguments(arguments, plain), options, (one, one, one))
            return self._for_host.compile_at(call, {}, origin())

    @contextlib.contextmanager
    def _launching(self, name: str, arguments: dict[str, Any]) -> Iterator[None]:
        if self._number in self._known and name not in self._known[self._number].names:
            yield
            return
        number = self._number
        self._number += 1
        self._show(number, False, arguments)
        yield
        self._show(number, True, arguments)

    def _show(self, number: int, after: bool, arguments: dict[str, Any]) -> None:
        if self._watch is not None:
            with real_tensors():
                self._watch(number, after, storages_of(arguments))


class _FromArguments(InterpretedKernel):
    """Interprets a kernel on the eager launch's own arguments, so a fault of the trace cannot affect it.

    GPU memory is copied to the host before the launch, and back after it.
    """

    def __init__(self, kernel: JITFunction, arguments: dict[str, Any]) -> None:
        self._kernel = kernel
        self._arguments = arguments
        self._memory = {storage.data_ptr(): (storage, storage.cpu()) for storage in storages_of(arguments)}

    def run(self, grid: list[int]) -> None:
        self.launch(grid, 0)
        for storage, on_host in self._memory.values():
            if storage is not on_host:
                storage.copy_(on_host)

    def _argument(self, name: str, entry: Any, places: Any) -> Any:
        parameter = self._kernel.params[self._kernel.arg_names.index(name)]
        if parameter.is_constexpr:
            return entry.value if isinstance(entry, tl.constexpr) else entry
        if parameter.annotation_type and isinstance(entry, (int, float)):
            return interpreter.scalar(entry, parameter.annotation_type)
        return map_arguments(entry, self._convert)

    def _convert(self, value: Any) -> Any:
        if isinstance(value, TensorDescriptor):
            shape = [interpreter.scalar(size, "i32") for size in value.shape]
            strides = [interpreter.scalar(stride, "i64") for stride in value.strides[:-1]]
            return interpreter.descriptor(self._convert(value.base), shape, strides, value.block_shape, value.padding)
        if hasattr(value, "data_ptr"):
            tensor = tensor_behind(value)
            start = tensor.untyped_storage().data_ptr()
            moved = self._memory[start][1].data_ptr() - start if tensor.numel() else 0
            return interpreter.scalar(value.data_ptr() + moved, mangle_type(value))
        if isinstance(value, (int, float)):
            return interpreter.scalar(value, mangle_type(value))
        return value.value if isinstance(value, tl.constexpr) else value
