"""Describes what packages export, and finds what would break a program written for an earlier description.

As a script, it prints the description of the packages that it is given, as JSON.
"""

import dataclasses
import importlib
import inspect
import json
import sys
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
SUBMODULES = {"kl_core": ["kl_core.conformance"], "kernel_lens": ["kernel_lens.testing"]}


def parameters_of(function):
    """By name: its position or None, and whether a call must give it."""
    every = enumerate(inspect.signature(function).parameters.values())
    return {
        one.name: [at if one.kind in POSITIONAL else None, one.default is one.empty and one.kind not in VARIADIC]
        for at, one in every
    }


def _entries(name, value):
    yield name, parameters_of(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from ((f"{name}.{field.name}", None) for field in fields)
        yield from ((f"{name}.{member}", None) for member in inspect.get_annotations(value) if member[0] != "_")
        for member in dir(value):
            if not member.startswith("_") or member in ("__init__", "__call__", "__enter__"):
                found = getattr(value, member)
                yield from (
                    [(f"{name}.{member}", None)] if inspect.isclass(found) else _entries(f"{name}.{member}", found)
                )


def _command_line(command, name):
    yield from (
        (f"{name} {option}", None)
        for param in command.params
        for option in param.opts + param.secondary_opts
        if option[0] == "-"
    )
    for word, inner in getattr(command, "commands", {}).items():
        yield f"{name} {word}", None
        yield from _command_line(inner, f"{name} {word}")


def describe(packages):
    """Each exported name, member, command and flag. A function has its parameters, and anything else None."""
    import typer

    from kernel_lens._cli import app

    found = dict(_command_line(typer.main.get_command(app), "kernel-lens"))
    for package in packages:
        for module in map(importlib.import_module, [package, *SUBMODULES.get(package, ())]):
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
                found.update(_entries(f"{module.__name__}.{name}", getattr(module, name)))
    return found


def breaks(before, after):
    for name, old in before.items():
        if name not in after:
            yield f"{name} is gone"
        elif old is not None:
            yield from (f"{name}: {fault}" for fault in _changed_parameters(old, after[name] or {}))


def _changed_parameters(old, new):
    for name, (position, _) in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif position not in (None, new[name][0]):
            yield f"{name} has moved"
    for name, (_, is_required) in new.items():
        if is_required and not old.get(name, (None, False))[1]:
            yield f"{name} is now required"


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1:])))
