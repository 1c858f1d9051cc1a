"""Serves a model that has a cache class of its own, as FLA's models do, if all that it keeps has a fixed size."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kernel_lens._llm.architecture import refusal
from kernel_lens._llm.cache import CacheLayout, Exchange, Length


class OwnCache(CacheLayout):
    """The layout of a cache that is known only from `examples`, which the model has filled for one row.

    The examples are by their numbers of tokens. A call gets a copy of one, with other tensors in the place of its own.
    Whatever else that holds, such as a count of tokens, stays as in the example of the `length` that is stated.
    """

    def __init__(self, examples: Mapping[int, Any]) -> None:
        self._examples = dict(examples)
        first, *others = (self.states_in(example) for example in examples.values())
        if not first:
            raise refusal("it returns no cache")
        if any([tensor.shape for tensor in other] != [tensor.shape for tensor in first] for other in others):
            raise refusal("it has a cache class of its own, in which a tensor grows with the text")
        self.recurrent = first

    def empty(self) -> None:
        return None

    def open(self, states: Sequence[torch.Tensor], exchange: Exchange, length: Length) -> Any:
        stated = length()
        example = self._examples[min(self._examples, key=lambda count: abs(count - stated))]
        replaced = {id(tensor): state for tensor, state in zip(self.states_in(example), states, strict=True)}
        return copy.deepcopy(example, replaced)

    def states_in(self, cache: Any) -> list[torch.Tensor]:
        return list(_tensors_in(cache))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)
    elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, torch.SymInt)):
        yield from _tensors_in(vars(value))
