"""Follows a Helion kernel as the Triton kernel and the host code that Helion generates for it.

Helion compiles with fake tensors and symbols of its own, so it cannot compile inside a trace. It gets real tensors
with the trace's sizes instead, on another thread. The host code that it generates is then traced like any other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kl_core import logger
from kl_trace._capture.python_state.snapshot import Snapshot
from kl_trace._capture.real_runs import preserved, run_at
from kl_trace._capture.recorder import Recorder
from kl_trace._compat import helion_api
from kl_trace._compat.helion_api import HELION
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import real_tensors
from kl_trace._example.example import Example
from kl_trace._example.origin import refusal
from kl_trace._ir.call import map_arguments
from kl_trace._ir.tape import leaves, map_leaves
from kl_trace._sizes.symbols import SYMBOLIC

_MOST_ELEMENTS = 2**31 - 1  # Helion indexes with 32 bits unless a tensor is larger.


def let_helion_tune(example: Example) -> None:
    """Run the model once on a GPU if its code names a Helion kernel, since Helion tunes that in its first call."""
    if not helion_api.is_imported() or example.device.type != "cuda":
        return
    if Snapshot(example.module).reaches(tuple(target.owner for target in helion_api.kernel_calls())):
        with preserved(example.module), contextlib.suppress(Exception):  # The trace explains an error better.
            run_at(example, [tensor.shape for tensor in example.tensors])


def patch_helion(patches: Patches, recorder: Recorder) -> None:
    """Trace the calls of Helion's kernels, if Helion is in use."""
    if not helion_api.is_imported():
        return

    def call_kernel(_: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(recorder, kernel, kernel.normalize_args(*args, **kwargs), None)

    def call_bound(_: Any, bound: Any, *args: Any) -> Any:
        return _call(recorder, bound.kernel, bound.kernel.normalize_args(*args), helion_api.chosen_config(bound))

    with HELION.required():
        of_kernel, of_bound = helion_api.kernel_calls()
        patches.wrap(of_kernel, call_kernel)
        patches.wrap(of_bound, call_bound)


def _call(recorder: Recorder, kernel: Any, args: Sequence[Any], config: Any) -> Any:
    if kernel.settings.backend != "triton":
        raise refusal(
            f"calls {kernel.name!r} on Helion's backend {kernel.settings.backend!r}", "Use its Triton backend."
        )
    with HELION.required():
        args = _with_plain_constexprs(kernel, args)
        with real_tensors():
            tensors = leaves(args, torch.Tensor)
            if any(tensor.numel() > _MOST_ELEMENTS for tensor in tensors if _has_symbols(recorder, tensor)):
                raise refusal(f"gives {kernel.name!r} a dynamic tensor of over 2**31 elements", "Narrow its range.")
            real_args = _real_arguments(recorder, args)
            with ThreadPoolExecutor(1) as outside_the_trace:
                bound, host_code = outside_the_trace.submit(_generate, kernel, real_args, config).result()
            if helion_api.needs_exact_sizes(bound) and any(_has_symbols(recorder, tensor) for tensor in tensors):
                raise refusal(
                    f"gives a dynamic size to {kernel.name!r}, which Helion compiles for one size at a time",
                    "Write @helion.kernel(static_shapes=False), or compile the model for fixed sizes.",
                )
            if helion_api.facts_relied_on(bound, args) != helion_api.facts_relied_on(bound, real_args):
                raise refusal(
                    f"calls {kernel.name!r}, which Helion specialises on the values or the addresses of its arguments",
                    "Give it a config that indexes with pointers, or write it in Triton.",
                )
    return host_code(*args, _launcher=functools.partial(_launch, kernel.name))


def _with_plain_constexprs(kernel: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments, with a plain number for each size that Helion writes into the kernel's code."""
    constexpr = helion_api.constexpr_type()
    plain = []
    for value, is_annotated in zip(args, helion_api.constexpr_parameters(kernel), strict=True):
        is_constexpr = is_annotated or isinstance(value, constexpr)
        plain.append(map_leaves(value, torch.SymInt, int) if is_constexpr else value)
    return tuple(plain)


def _has_symbols(recorder: Recorder, tensor: torch.Tensor) -> bool:
    return any(recorder.env.symbols.expr(size).symbols for size in (*tensor.shape, *tensor.stride()))


def _real_arguments(recorder: Recorder, args: Sequence[Any]) -> Any:
    """Arguments with the sizes, strides and shared storages that `args` have in this trace, and any contents."""
    storages: dict[int, torch.Tensor] = {}
    tensors: dict[int, torch.Tensor] = {}

    def number(value: Any) -> Any:
        return recorder.env.symbols.expr(value).evaluate(recorder.env.point)

    def real(value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return bool(value) if isinstance(value, torch.SymBool) else number(value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in tensors:
            storage = recorder.ref(value).storage
            if storage not in storages:
                size = number(value.untyped_storage().nbytes())
                storages[storage] = torch.empty(size, dtype=torch.uint8, device=value.device)
            layout = map_arguments([value.storage_offset(), tuple(value.shape), value.stride()], number)
            empty = torch.empty(0, dtype=value.dtype, device=value.device)
            tensors[id(value)] = empty.set_(storages[storage].untyped_storage(), *layout)
        return tensors[id(value)]

    return map_arguments(args, real)


def _generate(kernel: Any, args: Sequence[Any], config: Any) -> tuple[Any, Callable[..., Any]]:
    """The kernel as Helion binds it to these arguments, and the host function that launches it."""
    bound = kernel.bind(args)
    if config is None:
        config = helion_api.chosen_config(bound)
    if config is None:
        logger.info("Helion has not tuned %r for these arguments, so it gets its default config.", kernel.name)
        config = kernel.configs[0] if kernel.configs else bound.config_spec.default_config()
    return bound, bound.compile_config(config)


def _launch(name: str, *args: Any, **options: Any) -> Any:
    """Launch as Helion does. An option with an underscore asks for more, such as memory that outlasts the launch."""
    for option, value in options.items():
        if option.startswith("_") and option != "_tensor_memory" and value:
            raise refusal(
                f"calls {name!r}, which needs {option.strip('_').replace('_', ' ')} from Helion's launcher",
                "Give it a config without clusters or scheduling across loops, and keep it on one GPU.",
            )
    return helion_api.default_launcher()(*args, **options)
