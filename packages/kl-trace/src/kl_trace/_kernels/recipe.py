"""A recipe says how to run a cubin's kernel in Triton's interpreter: which function, with what.

A bundle keeps it as `kernels/<digest>.json`. A leaf is {"param": position, ...} if it comes from the
launch, and otherwise names a constant.
"""

from __future__ import annotations

import collections
import importlib
import json
from typing import Any

from kl_core import BackendError, Param
from kl_trace._compat.triton_api import JITCallable, tl
from kl_trace._ir.call import Descriptor
from kl_trace._ir.dependencies import content_key
from kl_trace._kernels.binding import Binding, Leaf
from kl_trace._kernels.source import digest, generated_source, kernel_from_source, source_text

# What this process has compiled. It finds kernels that no import reaches, such as local ones.
_in_this_process: dict[str, Any] = {}


def _function(function: JITCallable) -> dict[str, str]:
    if text := generated_source(function):
        return {"generated": text}
    source = digest(source_text([function]))
    # Two functions of one text may still differ in what they capture.
    instance = content_key(function)
    _in_this_process[instance] = function
    return {"module": function.fn.__module__, "name": function.fn.__qualname__, "source": source, "instance": instance}


def _constant(value: Any) -> dict[str, Any]:
    value = value.value if isinstance(value, tl.constexpr) else value
    if value is None or type(value) in (bool, int, float, str):
        return {"value": value}
    if isinstance(value, JITCallable):
        return {"function": _function(value)}
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    text = f"{type(value).__name__} {getattr(value, '__qualname__', value)}"
    _in_this_process[text] = value
    return {"object": text}


def write_recipe(binding: Binding, layout: list[tuple[Leaf, list[Param]]]) -> str:
    """The recipe of a binding, as JSON."""
    remaining = iter(layout)
    position = 0

    def encode(item: Any) -> dict[str, Any]:
        nonlocal position
        if isinstance(item, tuple):
            return {"tuple": [encode(inner) for inner in item], "fields": getattr(item, "_fields", None)}
        leaf, params = next(remaining)
        if not params:
            return _constant(leaf.stand_in)
        described = {"param": position, "type": leaf.type, "aligned": leaf.aligned}
        position += len(params)
        if isinstance(leaf.value, Descriptor):
            described |= {"count": len(params), "element": leaf.value.base.dtype}
            described |= {name: leaf.value.settings[name] for name in ("block_shape", "padding")}
            described["mapped"] = params[0].kind == "tensor_map"
        return described

    arguments = {name: encode(item) for name, item in binding.arguments.items()}
    return json.dumps({"kernel": _function(binding.call.kernel), "arguments": arguments})


def find_function(entry: dict[str, str]) -> Any:
    """The `@triton.jit` function that a recipe's entry names."""
    if "generated" in entry:
        return kernel_from_source(entry["generated"])
    where = f"the kernel {entry['name']!r} of the module {entry['module']!r}"
    if (known := _in_this_process.get(entry["instance"])) is not None:
        if content_key(known) != entry["instance"]:
            raise BackendError(
                f"A global or a helper of {where} has changed since compiling.", "Compile the model again."
            )
        return known
    try:
        found: Any = importlib.import_module(entry["module"])
        for part in entry["name"].split("."):
            found = getattr(found, part)
        while not isinstance(found, JITCallable):
            found = found.fn
    except (ImportError, AttributeError) as error:
        raise BackendError(
            f"The reference backend runs {where} from its Python source, and cannot import it ({error}).",
            "Define it at the top level of a module on sys.path, or use another backend.",
        ) from None
    if digest(source_text([found])) != entry["source"]:
        raise BackendError(f"The source of {where} has changed since compiling.", "Compile the model again.")
    return found


def read_constant(entry: dict[str, Any]) -> Any:
    """The value of a constexpr argument in a recipe."""
    if "function" in entry:
        return find_function(entry["function"])
    if "dtype" in entry:
        return tl.dtype(entry["dtype"])
    if "object" in entry and entry["object"] not in _in_this_process:
        raise BackendError(
            f"The reference backend cannot recreate the constexpr {entry['object']}.",
            "Compile and run the model in one Python process, or use another backend.",
        )
    return _in_this_process[entry["object"]] if "object" in entry else entry["value"]


def make_tuple(entry: dict[str, Any], items: list[Any]) -> tuple[Any, ...]:
    """A tuple argument of a recipe, which is a named tuple if the model passed one."""
    return collections.namedtuple("Arguments", entry["fields"])(*items) if entry["fields"] else tuple(items)
