"""Intercepts Triton's launches, below any stack of autotuners and heuristics."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kl_core import Expr
from kl_trace._capture.recorder import Recorder
from kl_trace._capture.shims.functions import Address
from kl_trace._capture.stand_ins import holds_no_tensor, tensor_behind, tensors_held
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import real_tensors
from kl_trace._compat.triton_api import DESCRIPTORS, Autotuner, Config, JITCallable, JITFunction, MockTensor, tl
from kl_trace._example.example import dtype_name
from kl_trace._example.origin import origin, refusal
from kl_trace._ir.call import Choice, Descriptor, KernelCall, Pointer, Varying, map_arguments
from kl_trace._ir.dependencies import refresh
from kl_trace._ir.tape import KernelLaunch
from kl_trace._kernels.compiler import Compiler
from kl_trace._kernels.source import unused_parameters
from kl_trace._sizes.symbols import SYMBOLIC

_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_LAUNCH_OPTIONS = (
    "num_warps",
    "num_ctas",
    "num_stages",
    "maxnreg",
    "enable_fp_fusion",
    "launch_cooperative_grid",
    "launch_pdl",
)


def pruned_configs(tuner: Autotuner, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The configs that an autotuner would consider for these arguments."""
    if len(tuner.configs) > 1 and tuner.early_config_prune:
        return list(tuner.early_config_prune(tuner.configs, dict(zip(tuner.arg_names, args, strict=False)), **kwargs))
    return list(tuner.configs)


def adopt_config(patches: Patches, tuner: Autotuner, config: Config, args: Any, kwargs: dict[str, Any]) -> None:
    """Do what an autotuner does between choosing `config` and launching with it."""
    patches.set(targets.best_config(tuner), config)
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})


def bind_arguments(kernel: JITFunction, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The value of each of the kernel's parameters, in order. Launch options such as `num_warps` are left out."""
    signature = kernel.signature
    bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    return dict(bound.arguments)


class Launches:
    """Puts each of Triton's launches on the tape, in place of making it.

    `configs` has the config that tuning chose, by the autotuner and the number of its call. Any other call takes the
    first config that survives pruning and is not `rejected`. If a config is too large for some of the GPUs, the most
    similar one that may fit them all replaces it.
    """

    def __init__(
        self, recorder: Recorder, compiler: Compiler, configs: Mapping[tuple[Any, int], Any], rejected: list[Any]
    ) -> None:
        self._recorder = recorder
        self._compiler = compiler
        self._configs = configs
        self._rejected = rejected
        self._choices: list[Choice] = []
        self._ids = itertools.count()
        self.counts: collections.Counter[Any] = collections.Counter()

    def install(self, patches: Patches) -> None:
        patches.wrap(targets.LAUNCH, self._run)
        patches.wrap(targets.LAUNCH_INTERPRETED, self._refuse_interpreted)
        patches.wrap(targets.LAUNCH_COMPILED, self._run_compiled)
        for target in set(targets.tuner_runs()):
            patches.wrap(target, functools.partial(self._run_tuner, patches))

    @staticmethod
    def _refuse_interpreted(*_: Any, **__: Any) -> None:
        raise refusal(
            "launches a kernel that TRITON_INTERPRET=1 made uncompilable", "Unset it before importing Triton."
        )

    def _run_tuner(self, patches: Patches, _: Any, tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        valid = pruned_configs(tuner, args, kwargs)
        valid = [config for config in valid if not any(config is other for other in self._rejected)]
        if not valid:
            raise refusal("prunes every autotune config", "Keep one config that is valid for these sizes.")
        ordinal = self.counts[tuner]
        self.counts[tuner] += 1
        config = self._configs.get((tuner, ordinal))
        if config is None or (config in tuner.configs and config not in valid):
            config = valid[0]
        if (tuner, config) in self._compiler.oversized:
            smaller = [other for other in valid if (tuner, other) not in self._compiler.oversized]
            config = min(smaller, key=functools.partial(_settings_apart, config), default=config)
        adopt_config(patches, tuner, config, args, kwargs)
        everything = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
        key = {name: everything[name] for name in tuner.keys if name in everything}
        key = map_arguments(key, self._key_part)
        self._choices.append(Choice(tuner, ordinal, key, config, len(valid)))
        try:
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            self._choices.pop()

    def _key_part(self, value: Any) -> Any:
        """What an argument adds to an autotuner's key. A tensor adds only its dtype."""
        if isinstance(value, SYMBOLIC):
            return self._plain(value)
        return value.dtype if isinstance(value, torch.Tensor) else value

    def _run_compiled(self, _: Any, compiled: Any, grid: Any) -> Callable[..., None]:
        """Intercept `compiled[grid]`, the direct launch of a kernel that was compiled before the trace."""
        kernel = getattr(compiled.src, "fn", None)
        if not isinstance(kernel, JITFunction):
            raise refusal("launches a kernel that was compiled from IR", "Launch the @triton.jit function.")
        options = {name: getattr(compiled.metadata, name) for name in _LAUNCH_OPTIONS}
        constants = {
            kernel.arg_names[path[0]]: value
            for path, value in compiled.src.constants.items()
            if path[0] in kernel.constexprs and len(path) == 1  # A longer path leads into a tuple.
        }
        return _Handle(kernel, {**options, **constants}, lambda: compiled)[grid]

    def _run(self, _: Any, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Handle:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        given = bind_arguments(kernel, args, kwargs)
        functions = tuple((function, refresh(function)) for function in _functions_among([kernel, given]))
        storages: dict[int, int] = {}
        unused = unused_parameters(kernel)
        arguments = {}
        for parameter, (name, value) in zip(kernel.params, given.items(), strict=True):
            if parameter.is_constexpr and name in unused:
                arguments[name] = map_arguments(value, _without_symbol)
            else:
                convert = functools.partial(self._argument, storages, constexpr=parameter.is_constexpr)
                arguments[name] = map_arguments(value, convert)
        # Triton takes a keyword such as num_warps as an option even when it is a parameter too.
        options = {
            name: self._argument(storages, value, constexpr=True)
            for name, value in kwargs.items()
            if name not in given or name in _LAUNCH_OPTIONS
        }
        if warmup:
            grid = (1,)
        elif callable(grid):
            grid = grid(dict(given))
        extents = tuple(grid)
        if not 1 <= len(extents) <= 3:
            raise refusal(f"gives {kernel.__name__!r} a grid of {len(extents)} axes", "Use one, two or three.")
        x, y, z = (self._integer(extent) for extent in (*extents, 1, 1)[:3])
        call = KernelCall(kernel, arguments, options, (x, y, z), tuple(self._choices), functions)
        if not warmup:
            self._recorder.tape.events.append(KernelLaunch(call, tuple(storages), origin(), next(self._ids)))
        constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr}
        settings = {**{name: kwargs[name] for name in options}, **constants}
        return _Handle(kernel, settings, functools.partial(self._compile_now, call, origin()))

    def _compile_now(self, call: KernelCall, place: str) -> Any:
        """Compile a launch at once, since host code looks at the compiled kernel.

        What that code sees depends on the constexprs, so the trace assumes the values that they have now.
        """
        env = self._recorder.env

        def settle(value: Any) -> Any:
            if isinstance(value, Varying) and value.constexpr:
                env.assume(Expr.call("eq", value.value, value.value.evaluate(env.point)), value.value)
            return value

        map_arguments({"arguments": call.arguments, "options": call.options}, settle)
        with real_tensors():
            return self._compiler.compile_at(call, env.point, place)

    def _integer(self, value: Any) -> Expr:
        if isinstance(value, (float, torch.SymFloat)):
            raise refusal("gives a grid or a descriptor a float", "Use triton.cdiv or //.")
        return self._recorder.env.symbols.expr(value if isinstance(value, SYMBOLIC) else int(value))

    def _plain(self, value: Any, *, constexpr: bool = False) -> Any:
        expr = self._recorder.env.symbols.expr(value)
        kind = _TYPES[type(value)]
        return Varying(expr, kind, constexpr) if expr.symbols else kind(expr.evaluate({}))

    def _argument(self, storages: dict[int, int], value: Any, *, constexpr: bool) -> Any:
        if isinstance(value, tl.constexpr) and isinstance(value.value, SYMBOLIC):
            value = value.value
            constexpr = True
        if isinstance(value, SYMBOLIC):
            return self._plain(value, constexpr=constexpr)
        if isinstance(value, Address):
            return int(value)
        if isinstance(value, MockTensor):
            return Pointer(None, Expr.of(0), dtype_name(value.dtype), value.dtype)
        if hasattr(value, "data_ptr"):
            if constexpr:
                raise refusal("passes a tensor as a constexpr", "Remove the tl.constexpr annotation.")
            return self._pointer(storages, value)
        if isinstance(value, DESCRIPTORS):
            settings = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)[3:]}
            settings["block_shape"] = [int(size) for size in value.block_shape]
            shape = tuple(map(self._integer, value.shape))
            strides = tuple(map(self._integer, value.strides))
            return Descriptor(self._pointer(storages, value.base), shape, strides, settings, type(value))
        return value

    def _pointer(self, storages: dict[int, int], value: Any) -> Pointer:
        if isinstance(value, torch.Tensor):
            tensor = value
            offset = None
        else:
            tensor, offset = self._follow(value)
        dtype = dtype_name(tensor.dtype)
        ref = self._recorder.ref(tensor)
        if 0 in ref.sizes:
            return Pointer(None, Expr.of(0), dtype, value.dtype)
        if offset is not None and offset % ref.dtype.itemsize != 0:
            raise refusal(f"points into the middle of an element of {dtype}", "Hold a view of that tensor's bytes.")
        if offset is None:
            offset = ref.offset * ref.dtype.itemsize
        offset = self._recorder.env.symbols.expr(offset)
        operand = storages.setdefault(ref.storage, len(storages))
        return Pointer(operand, offset, dtype, value.dtype)

    def _follow(self, stand_in: Any) -> tuple[torch.Tensor, Any]:
        """The tensor behind an object with a `data_ptr()`, and how many bytes into that tensor's storage it points."""
        address = stand_in.data_ptr()
        if not isinstance(address, Address):  # The object stored a real address before the trace.
            with real_tensors():
                tensor = tensor_behind(stand_in)
                return tensor, address - tensor.untyped_storage().data_ptr()
        for tensor in tensors_held(stand_in):
            if self._recorder.ref(tensor).storage == address.storage:
                return tensor, address.offset
        raise holds_no_tensor(stand_in)


def _settings_apart(first: Config, second: Config) -> int:
    """The number of the first config's settings that differ in the second."""
    theirs = second.all_kwargs()
    return len([name for name, value in first.all_kwargs().items() if theirs.get(name) != value])


def _functions_among(arguments: Any) -> list[Any]:
    """The `@triton.jit` functions among nested arguments, also those that are wrapped in a `tl.constexpr`."""
    found: list[Any] = []

    def collect(value: Any) -> None:
        if isinstance(value, tl.constexpr):
            value = value.value
        if isinstance(value, JITCallable):
            found.append(value)

    map_arguments(arguments, collect)
    return found


def _without_symbol(value: Any) -> Any:
    """0 for a symbolic constexpr that the kernel never uses, so that it does not cause a variant for each value."""
    return 0 if isinstance(value, SYMBOLIC) else value


class _Handle:
    """Stands for the `CompiledKernel` that a launch or a warm-up returns. It compiles only if looked at."""

    def __init__(self, kernel: JITFunction, settings: dict[str, Any], compile_now: Callable[[], Any]) -> None:
        self._kernel = kernel
        self._settings = settings
        self._compile = functools.cache(compile_now)

    def _init_handles(self) -> None:
        """Do nothing: the plugin loads the kernel."""

    def __getattr__(self, name: str) -> Any:
        if name in ("run", "function") or name.startswith("_"):
            raise AttributeError(f"a traced kernel has no {name!r}: launch it as kernel[grid](...)")
        return getattr(self._compile(), name)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: Any = None) -> None:
            names = list(inspect.signature(self._kernel.fn).parameters)
            if len(args) < len(names):
                names = [p.name for p in self._kernel.params if not p.is_constexpr]
            self._kernel.run(grid=grid, warmup=False, **{**dict(zip(names, args, strict=True)), **self._settings})

        return launch
