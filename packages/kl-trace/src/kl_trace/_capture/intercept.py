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
from kl_trace._compat.triton_api import Autotuner, Config, JITCallable, JITFunction, MockTensor, TensorDescriptor, tl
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
    """What an autotuner does between choosing `config` and launching with it."""
    patches.set(targets.best_config(tuner), config)
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})


def bind_arguments(kernel: JITFunction, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every parameter of `kernel`, in order, without the launch's options."""
    signature = kernel.signature
    bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    return dict(bound.arguments)


class Launches:
    """Puts each of Triton's launches on the tape, in place of making it.

    `configs` has what tuning chose for each call of each tuner. Other calls take their first config that survives
    pruning and is not `rejected`. A config that fits only some of the GPUs gives way to one like it that may fit all.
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
        key = map_arguments(key, lambda value: self._plain(value) if isinstance(value, SYMBOLIC) else _brief(value))
        self._choices.append(Choice(tuner, ordinal, key, config, len(valid)))
        try:
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            self._choices.pop()

    def _run_compiled(self, _: Any, compiled: Any, grid: Any) -> Callable[..., None]:
        """A kernel that was compiled before the trace, and is launched directly."""
        kernel = getattr(compiled.src, "fn", None)
        if not isinstance(kernel, JITFunction):
            raise refusal("launches a kernel that was compiled from IR", "Launch the @triton.jit function.")
        options = {name: getattr(compiled.metadata, name) for name in _LAUNCH_OPTIONS}
        constants = {
            kernel.arg_names[p[0]]: v
            for p, v in compiled.src.constants.items()
            if p[0] in kernel.constexprs and len(p) == 1
        }
        return _Handle(kernel, {**options, **constants}, lambda: compiled)[grid]

    def _run(self, _: Any, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Handle:
        if kernel.is_gluon():
            raise refusal(f"launches the Gluon kernel {kernel.__name__!r}", "Write it with @triton.jit.")
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        given = bind_arguments(kernel, args, kwargs)
        functions = tuple((function, refresh(function)) for function in _functions_among([kernel, given]))
        storages: dict[int, int] = {}
        unused = unused_parameters(kernel)
        arguments = {}
        for parameter, (name, value) in zip(kernel.params, given.items(), strict=True):
            ignored = parameter.is_constexpr and name in unused
            convert = functools.partial(self._argument, storages, constexpr=parameter.is_constexpr)
            arguments[name] = map_arguments(
                value, (lambda v: 0 if isinstance(v, SYMBOLIC) else v) if ignored else convert
            )
        # Triton takes a keyword such as num_warps as an option even when it is a parameter too.
        options = {
            name: self._argument(storages, value, constexpr=True)
            for name, value in kwargs.items()
            if name not in given or name in _LAUNCH_OPTIONS
        }
        extents = (1,) if warmup else tuple(grid(dict(given)) if callable(grid) else grid)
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
        """Host code looks at the compiled kernel, so it depends on the constexprs that this trace has."""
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
        if isinstance(value, TensorDescriptor):
            settings = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)[3:]}
            settings["block_shape"] = [int(size) for size in value.block_shape]
            shape, strides = (tuple(map(self._integer, part)) for part in (value.shape, value.strides))
            return Descriptor(self._pointer(storages, value.base), shape, strides, settings)
        return value

    def _pointer(self, storages: dict[int, int], value: Any) -> Pointer:
        tensor, offset = (value, None) if isinstance(value, torch.Tensor) else self._follow(value)
        dtype = dtype_name(tensor.dtype)
        ref = self._recorder.ref(tensor)
        if 0 in ref.sizes:
            return Pointer(None, Expr.of(0), dtype, value.dtype)
        if offset is not None and offset % ref.dtype.itemsize != 0:
            raise refusal(f"points into the middle of an element of {dtype}", "Hold a view of that tensor's bytes.")
        offset = self._recorder.env.symbols.expr(ref.offset * ref.dtype.itemsize if offset is None else offset)
        return Pointer(storages.setdefault(ref.storage, len(storages)), offset, dtype, value.dtype)

    def _follow(self, stand_in: Any) -> tuple[torch.Tensor, Any]:
        """The tensor that it stands for, and how many bytes into that one's storage it points."""
        address = stand_in.data_ptr()
        if not isinstance(address, Address):  # It noted its address before the trace.
            with real_tensors():
                tensor = tensor_behind(stand_in)
                return tensor, address - tensor.untyped_storage().data_ptr()
        for tensor in tensors_held(stand_in):
            if self._recorder.ref(tensor).storage == address.storage:
                return tensor, address.offset
        raise holds_no_tensor(stand_in)


def _settings_apart(first: Config, second: Config) -> int:
    theirs = second.all_kwargs()
    return sum(theirs.get(name) != value for name, value in first.all_kwargs().items())


def _functions_among(arguments: Any) -> list[Any]:
    found: list[Any] = []
    map_arguments(arguments, lambda value: found.append(value.value if isinstance(value, tl.constexpr) else value))
    return [value for value in found if isinstance(value, JITCallable)]


def _brief(value: Any) -> Any:
    return value.dtype if isinstance(value, torch.Tensor) else value


class _Handle:
    """Stands for the `CompiledKernel` that a launch or a warm-up returns. It compiles only if looked at."""

    def __init__(self, kernel: JITFunction, settings: dict[str, Any], compile_now: Callable[[], Any]) -> None:
        self._kernel = kernel
        self._settings = settings
        self._compile = functools.cache(compile_now)

    def _init_handles(self) -> None:
        """Loading is the plugin's business."""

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
