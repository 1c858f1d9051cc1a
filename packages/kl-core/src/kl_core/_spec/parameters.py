"""Matches the arguments of a call with those of the example, by the parameters of `forward`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kl_core._errors import InputError
from kl_core._spec.tree import Tree


@dataclass(frozen=True)
class Parameters:
    """The parameters of `forward`, as far as a call of the bundle needs them.

    - `positional`: the parameters that a position can fill. The first `positional_only` of them take no keyword.
    - `defaults`: the constant defaults of the parameters that the example left out.
    - `overridden`: the arguments that a call must repeat, since the example gave another constant than the default.
    """

    positional: tuple[str, ...] = ()
    positional_only: int = 0
    defaults: dict[str, Tree] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.positional_only <= len(self.positional) or len(set(self.positional)) < len(self.positional):
            raise ValueError("the positional parameters are not valid")
        if any(tree.positions() or tree.positions("input") for tree in self.defaults.values()):
            raise ValueError("a default is not a constant")

    def arrange(
        self, args: Tree, keywords: Tree, inputs: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[Any, Any]]:
        """Rearrange a call so that it passes each argument as the example did, by position or by name.

        `args` and `keywords` are the example's, and `inputs` and `kwargs` are the call's. A constant that the call may
        leave out is filled in.
        """
        most = max(len(args.children), len(self.positional))
        if len(inputs) > most:
            noun = "item" if most == 1 else "items"
            raise self._mismatch(f"inputs: expected {most} {noun}, got {len(inputs)}.", args, keywords)
        given: dict[str | int, Any] = {self._key(at): value for at, value in enumerate(inputs)}
        for name, value in kwargs.items():
            if name in given:
                raise self._mismatch(f"The argument {name!r} came both by position and by name.", args, keywords)
            given[name] = value

        def take(key: str | int, tree: Tree) -> Any:
            if key in given:
                return given.pop(key)
            if tree.positions():
                raise self._mismatch(f"The argument {self._label(key)!r} is missing.", args, keywords)
            is_in_star_args = isinstance(key, int) and key >= len(self.positional)
            if is_in_star_args or self._label(key) in self.overridden:
                raise _left_out(self._label(key), tree.build(()))
            return tree.build(())

        by_position = [take(self._key(at), tree) for at, tree in enumerate(args.children)]
        by_name = {key: take(key, tree) for key, tree in zip(keywords.keys, keywords.children, strict=True)}
        for key, value in given.items():
            if (label := self._label(key)) not in self.defaults:
                raise self._mismatch(f"The example had no argument {label!r}.", args, keywords)
            self.defaults[label].flatten(value, f"The argument {label!r}")
        return by_position, by_name

    def _key(self, position: int) -> str | int:
        """The name of the parameter at `position` if a keyword can fill it too, and otherwise the position."""
        if self.positional_only <= position < len(self.positional):
            return self.positional[position]
        return position

    def _label(self, key: str | int) -> str:
        if isinstance(key, str):
            return key
        return self.positional[key] if key < len(self.positional) else f"inputs[{key}]"

    def _mismatch(self, cause: str, args: Tree, keywords: Tree) -> InputError:
        names = ", ".join([*map(self._label, range(len(args.children))), *map(str, keywords.keys)])
        return InputError(cause, f"Pass the example's arguments ({names}), or compile with an example of this call.")


def _left_out(name: str, value: Any) -> InputError:
    return InputError(
        f"The argument {name!r} is left out. The model was compiled for {value!r:.80}, "
        "which is not what forward takes without it.",
        "Arguments that are not tensors are fixed. Pass that value, or compile with an example that leaves it out.",
    )
