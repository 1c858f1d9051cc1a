"""Finds the entry of `dynamic_shapes` that belongs to each tensor of the example."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kl_core import UsageError, logger, pytree_node
from kl_trace._example.containers import Container, container_of
from kl_trace._example.example import Example

FORMS = "Give each input None, or a dict such as {0: torch.export.Dim('batch', min=1, max=8)}."


def readings(module: torch.nn.Module, example: Example, given: Any) -> list[list[Any]]:
    """Each way to read `given` as one entry for each argument of the example, the preferred one first.

    A sequence may follow the call, or as in `torch.export` the parameters of `forward`, where `*args` and
    `**kwargs` are one entry each.
    """
    count = len(example.args) + len(example.kwargs)
    if hasattr(given, "dynamic_shapes"):
        try:
            given = given.dynamic_shapes(module, example.args, example.kwargs)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"The {type(given).__name__} in dynamic_shapes does not fit the example: {error}",
                "Describe the example's own arguments, and register their classes as pytrees.",
            ) from None
    if isinstance(given, Mapping):
        return [_by_name(example, given)]
    found = []
    if isinstance(given, (tuple, list)):
        if len(given) in (count, len(example.args), 0):
            missing = count - len(given)
            found.append([*given] + [None] * missing)
        if len(given) == len(example.bound):
            try:
                found.append(_by_name(example, dict(zip(example.bound, given, strict=True))))
            except UsageError:
                if not found:
                    raise
    if not found:
        came = f"{len(given)} entries" if isinstance(given, (tuple, list)) else f"a {type(given).__name__}"
        raise UsageError(f"dynamic_shapes: expected True or one entry for each of {count} inputs, got {came}.", FORMS)
    trees = (*example.args_tree.children, *example.kwargs_tree.children)
    constants = [at for at, tree in enumerate(trees) if not tree.positions()]
    # Prefer the readings that give no entry to an argument without tensors.
    found = [specs for specs in found if not any(specs[at] for at in constants)] or found
    return found[:1] if found[0] == found[-1] else found


def _by_name(example: Example, given: Mapping[Any, Any]) -> list[Any]:
    """One entry for each argument of the example, from a dict by the names of the parameters."""
    if unknown := given.keys() - {*example.signature.parameters, *example.kwargs}:
        names = ", ".join(map(repr, example.signature.parameters))
        raise UsageError(
            f"dynamic_shapes names {next(iter(unknown))!r}, which is no argument of forward. It has {names}.",
            "Give a dict by those names, or a tuple with an entry for each input. For one input, that is "
            '({0: torch.export.Dim("batch")},), with its comma.',
        )
    specs: list[Any] = []
    by_keyword = dict(given)
    for name, parameter in example.signature.parameters.items():
        spec = given.get(name)
        rest = len(example.args) - len(specs)
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            if spec and not (isinstance(spec, (tuple, list)) and len(spec) == rest):
                raise _not_nested(name)
            specs += spec or [None] * rest
        elif parameter.kind is inspect.Parameter.VAR_KEYWORD:
            if spec and name not in example.kwargs:
                if not (isinstance(spec, Mapping) and spec.keys() <= example.kwargs.keys()):
                    raise _not_nested(name)
                by_keyword |= spec
        elif rest:
            specs.append(spec)
    return [*specs, *map(by_keyword.get, example.kwargs)]


def by_tensor(example: Example, specs: Sequence[Any]) -> list[Any]:
    """Turn one entry for each argument into one entry for each tensor."""
    arguments = zip([*example.args, *example.kwargs.values()], specs, example.names, strict=True)
    return [spec for argument in arguments for spec in _leaves(*argument)]


def _leaves(value: Any, spec: Any, label: str) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield spec
    elif (container := container_of(value)) is not None:
        inner = {} if spec is None else _by_key(value, container, spec, label)
        for key, item in container.items.items():
            yield from _leaves(item, inner.get(key), f"{label}[{key!r}]")
    elif type(value) is int and hint_of(spec) in ("AUTO", "DYNAMIC"):
        logger.warning(
            "%s is an int, so it stays fixed at %d. To vary it, pass it as a tensor, or take it from an input's shape.",
            label,
            value,
        )


def _by_key(value: Any, container: Container, spec: Any, label: str) -> Mapping[Any, Any]:
    """The entries of `spec`, by the keys of the items of `container`, which is `value` taken apart."""
    if isinstance(spec, (tuple, list)) and (node := pytree_node(type(value))) and container.context is None:
        # A registered dataclass lists only some of its fields.
        children = node.flatten_fn(value)[0]
        unmatched = dict(container.items)
        found = {}
        for child, entry in zip(children, spec, strict=False):
            if keys := [key for key, item in unmatched.items() if item is child]:
                found[keys[0]] = entry
                del unmatched[keys[0]]
        if len(found) == len(spec) == len(children):
            return found
    if isinstance(spec, (tuple, list)):
        is_ordered = container.kind != "dict" or container.context is not None
        if is_ordered and len(spec) >= len(container.items):
            return dict(zip(container.items, spec, strict=False))
    elif (entries := container_of(spec)) and (
        isinstance(value, Mapping) or entries.items.keys() <= container.items.keys()
    ):
        return entries.items
    raise _not_nested(label)


def hint_of(dim: Any) -> str | None:
    """The last word of `Dim.AUTO`, `Dim.DYNAMIC` or `Dim.STATIC`, and None for anything else."""
    return getattr(getattr(dim, "type", None), "name", None)


def _not_nested(label: str) -> UsageError:
    return UsageError(f"dynamic_shapes is not nested as the inputs are, at {label!r}.", FORMS)
