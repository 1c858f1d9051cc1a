"""The layers of a fixed cache in which each row has its own length, behind the cache interfaces of `transformers`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from kl_core import TraceError

ATTENTION = ("full_attention", "sliding_attention")
RECURRENT = ("linear_attention", "conv", "mlp", "moe")  # The cache's layers for "mlp" and "moe" stay empty.
STATELESS = "dummy"
_RECURRENT_STATES = ("conv_states", "recurrent_states")
_ONE_LENGTH = "it asks its cache for one length, where each row has its own"


def refusal(reason: str) -> TraceError:
    """The error for a model whose use of its cache cannot be compiled."""
    return TraceError(
        f"compile_causal_lm cannot serve this model: {reason}.",
        "Write its prefill and decoding step as methods of a module, and give that to compile.",
    )


def keys_and_values(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values in an attention layer of a filled cache, as (rows, heads, positions, size)."""
    if any(tensor is None or tensor.ndim != 4 for tensor in (layer.keys, layer.values)):
        raise refusal("an attention layer does not keep its keys and values in the cache, by head")
    return layer.keys, layer.values


@dataclass(frozen=True)
class CacheSlots:
    """Where a call's tokens go in the cache.

    - `rows`: the row of the cache for each row of the call.
    - `positions`: the position of each token.
    - `is_leading`: whether `rows` is 0, 1, 2 and so on. The cache is then read as a view, with no copy.
    - `key_order`: each row's positions, rotated so that the call's last token comes last. It is None except for models
      such as GPT-Neo, which take the last key that they are given for the newest.
    """

    rows: torch.Tensor
    positions: torch.Tensor
    is_leading: bool
    key_order: torch.Tensor | None

    def read(self, state: torch.Tensor) -> torch.Tensor:
        return state[: self.rows.shape[0]] if self.is_leading else state.index_select(0, self.rows)

    def read_in_key_order(self, state: torch.Tensor) -> torch.Tensor:
        if self.key_order is None:
            return self.read(state)
        return state[self.rows[:, None], :, self.key_order].transpose(1, 2)


class AttentionState(torch.nn.Module):
    """One layer's keys and values, for all rows. `example` is that layer of a cache which the model has filled."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, example: Any, max_batch: int, max_length: int) -> None:
        super().__init__()
        for name, like in zip(("keys", "values"), keys_and_values(example), strict=True):
            self.register_buffer(name, like.new_zeros(max_batch, like.shape[1], max_length, like.shape[3]))

    def open(self, place: CacheSlots) -> AttentionLayer:
        return AttentionLayer(self, place)


class AttentionLayer(CacheLayerMixin):
    """The keys and the values of one attention layer, in buffers of a fixed length.

    `update` returns the whole length of the cache, and a mask hides what a query must not see.
    """

    is_compileable = True
    is_sliding = False

    def __init__(self, state: AttentionState, place: CacheSlots) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._state = state
        self._place = place
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Do nothing: this cache's memory exists from the start."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        state = self._state
        place = self._place
        state.keys[place.rows[:, None], :, place.positions] = key_states.transpose(1, 2)
        state.values[place.rows[:, None], :, place.positions] = value_states.transpose(1, 2)
        return place.read_in_key_order(state.keys), place.read_in_key_order(state.values)

    def get_max_length(self) -> int:
        return self._state.keys.shape[2]

    def get_seq_length(self) -> NoReturn:
        raise refusal(_ONE_LENGTH)

    def get_mask_sizes(self, query_length: int) -> NoReturn:
        raise refusal("it builds an attention mask of its own")


class NoState(torch.nn.Module):
    """A layer that keeps nothing in the cache. It may use the keys and values of another."""

    def __init__(self, example: Any) -> None:
        super().__init__()
        self._layer_class = type(example)

    def open(self, place: CacheSlots) -> Any:
        return self._layer_class()


class RecurrentState(torch.nn.Module):
    """One layer's convolution and recurrent states, for all rows. Zeros stand for a row with no past."""

    def __init__(self, example: Any, max_batch: int) -> None:
        super().__init__()
        self.count = example.number_of_states
        self.slots: list[tuple[str, int]] = []
        for kind in _RECURRENT_STATES:
            for index, like in getattr(example, kind).items():
                if like is None:
                    continue
                if like.shape[0] != 1:
                    raise refusal("a recurrent layer's state does not have the batch as its first axis")
                self.slots.append((kind, index))
                self.register_buffer(f"{kind}_{index}", like.new_zeros(max_batch, *like.shape[1:]))

    def tensor(self, kind: str, index: int) -> torch.Tensor:
        return self.get_buffer(f"{kind}_{index}")

    def open(self, place: CacheSlots) -> RecurrentLayer:
        return RecurrentLayer(self, place)


class RecurrentLayer(LinearAttentionLayer):
    """The state of one recurrent or convolutional layer.

    It always tells the model that there is a previous state, so that the model takes the same path for every chunk of a
    prompt.
    """

    def __init__(self, state: RecurrentState, place: CacheSlots) -> None:
        super().__init__(number_of_states=state.count)
        self._state = state
        self._place = place
        self._given = {slot: place.read(state.tensor(*slot)) for slot in state.slots}
        for (kind, index), tensor in self._given.items():
            getattr(self, kind)[index] = tensor
            getattr(self, f"is_{kind}_initialized")[index] = True
            self.has_previous_state[index] = True
            if kind == "conv_states":
                self.conv_kernel_size[index] = tensor.shape[-1]

    def get_seq_length(self) -> NoReturn:
        raise refusal(_ONE_LENGTH)

    def save(self) -> None:
        """Write the new states into the buffers, except those that the model has already updated there in place."""
        for (kind, index), given in self._given.items():
            found = getattr(self, kind)[index]
            if found is not given or not self._place.is_leading:
                self._state.tensor(kind, index).index_copy_(0, self._place.rows, found)
