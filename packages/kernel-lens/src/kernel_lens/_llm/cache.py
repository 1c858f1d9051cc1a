"""Gives a model a cache in which each row has its own length, behind the cache interfaces of `transformers`."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer, get_layer_types_and_kwargs
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask

from kernel_lens._llm.architecture import Architecture, refusal
from kl_core import UsageError

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_HYBRID = "hybrid"  # Such a layer has full attention and recurrent state.
_RECURRENT = ("linear_attention", "conv", "mlp", "moe", _HYBRID)  # The cache's layers for "mlp" and "moe" stay empty.
_STATELESS = "dummy"
_RECURRENT_STATES = ("conv_states", "recurrent_states")

Exchange = Callable[[int, torch.Tensor], torch.Tensor]
"""A function that stores a layer's new keys or values, and returns those of all positions.

Its first argument is the tensor's number in `CacheLayout.attention`.
"""
Length = Callable[[], int]
"""A function that gives the number of cached tokens, for a model that asks for one such number for all rows."""


class AttentionLayer(NamedTuple):
    """A layer with keys and values. `mask` is `FULL`, `SLIDING` or `CHUNKED`."""

    number: int
    mask: str


class CacheLayout(abc.ABC):
    """What a model keeps in its cache, and how to hand it other tensors in that place.

    Attributes:
        recurrent: An example of each state of a fixed size, with one row. Zeros stand for a row with no past.
        attention_layers: The layers that keep keys and values.
        attention: For each of those layers, an example of its keys and then of its values: (1, heads, positions, size).
        window: The length of a sliding window or of a chunk.
        mask_is_additive: The forms of mask to try. True is a mask that is added to the scores, and False a boolean one.
    """

    recurrent: Sequence[torch.Tensor] = ()
    attention_layers: Sequence[AttentionLayer] = ()
    attention: Sequence[torch.Tensor] = ()
    window = 0
    mask_is_additive: Sequence[bool] = (False,)

    @abc.abstractmethod
    def empty(self) -> Any:
        """What the model takes as its own cache at the start of a text."""

    @abc.abstractmethod
    def open(self, states: Sequence[torch.Tensor], exchange: Exchange, length: Length) -> Any:
        """A cache for one call, with `states` in the place of `recurrent`."""

    @abc.abstractmethod
    def states_in(self, cache: Any) -> list[torch.Tensor]:
        """The states after the call, in the order of `recurrent`."""

    def mask(self, by_kind: Callable[[str], torch.Tensor]) -> Any:
        """What the model takes as its attention mask."""
        return None


class StandardCache(CacheLayout):
    """The layout of a model that uses `DynamicCache`. `example` is one that it has filled for one row."""

    def __init__(self, architecture: Architecture, example: DynamicCache) -> None:
        self._config = architecture.config
        self._kinds, _ = get_layer_types_and_kwargs(architecture.text_config)
        self._layers = list(example.layers)
        self._slots: list[tuple[int, str, int]] = []  # For each recurrent state, its layer, its kind and its number.
        self.attention_layers = []
        for index, (kind, layer) in enumerate(zip(self._kinds, self._layers, strict=True)):
            if kind not in (FULL, SLIDING, CHUNKED, _STATELESS, *_RECURRENT):
                raise refusal(f"it has layers of the type {kind!r}")
            if kind in (FULL, SLIDING, CHUNKED, _HYBRID):
                self.attention_layers.append(AttentionLayer(index, FULL if kind == _HYBRID else kind))
            for name in _RECURRENT_STATES if kind in _RECURRENT else ():
                self._slots += [(index, name, at) for at, like in getattr(layer, name).items() if like is not None]
        self.recurrent = self.states_in(example)
        self.attention = [tensor for index, _ in self.attention_layers for tensor in _by_head(self._layers[index])]
        windows = {getattr(layer, "sliding_window", 0) for layer in self._layers} - {0}
        if len(windows) > 1:
            raise refusal("its sliding windows differ in length")
        self.window = max(windows, default=0)
        if self.attention and not architecture.takes_positions:
            raise refusal("its forward takes no position_ids")
        if self.attention:
            self.mask_is_additive = _forms_of_mask(architecture.text_config._attn_implementation)

    def empty(self) -> DynamicCache:
        return DynamicCache(config=self._config)

    def open(self, states: Sequence[torch.Tensor], exchange: Exchange, length: Length) -> Cache:
        numbers = {index: 2 * at for at, (index, _) in enumerate(self.attention_layers)}
        layers: list[Any] = []
        for index, (kind, example) in enumerate(zip(self._kinds, self._layers, strict=True)):
            if kind == _STATELESS:  # It may use the keys and values of another layer.
                layers.append(type(example)())
                continue
            layer = _LAYER_CLASSES[index in numbers, kind in _RECURRENT]()
            if isinstance(layer, LinearAttentionLayer):
                assert isinstance(example, LinearAttentionLayer)
                LinearAttentionLayer.__init__(layer, number_of_states=example.number_of_states)
            if isinstance(layer, _KeysAndValues):
                layer.exchanges = [functools.partial(exchange, numbers[index] + side) for side in (0, 1)]
                layer.length = length
            layers.append(layer)
        for (index, name, at), state in zip(self._slots, states, strict=True):
            _give_state(layers[index], name, at, state)
        return Cache(layers=layers)

    def states_in(self, cache: Any) -> list[torch.Tensor]:
        return [getattr(cache.layers[index], name)[at] for index, name, at in self._slots]

    def mask(self, by_kind: Callable[[str], torch.Tensor]) -> Any:
        """One mask, or with several kinds of attention a dict by type of layer."""
        masks = {kind: by_kind(kind) for kind in dict.fromkeys(layer.mask for layer in self.attention_layers)}
        if len(masks) > 1:
            return dict.fromkeys(self._kinds) | masks
        return next(iter(masks.values()), None)


def _by_head(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if any(tensor is None or tensor.ndim != 4 for tensor in (layer.keys, layer.values)):
        raise refusal("an attention layer does not keep its keys and values in the cache, by head")
    return layer.keys, layer.values


def _forms_of_mask(implementation: str) -> list[bool]:
    """Whether an attention function adds its mask. For one that has no mask registered, both are worth a try."""
    make_mask = ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
    if make_mask in (sdpa_mask, eager_mask):
        return [make_mask is eager_mask]
    if make_mask is not None and make_mask.__module__ == sdpa_mask.__module__:
        raise UsageError(
            f"The model's attention is {implementation!r}, which cannot take the mask that a paged cache needs.",
            'Load it with attn_implementation="sdpa".',
        )
    return [False, True]


def _give_state(layer: Any, name: str, at: int, state: torch.Tensor) -> None:
    """Put a recurrent state into a layer of the cache.

    The layer always says that there is a previous state, so that the model takes the same branch for every chunk.
    """
    getattr(layer, name)[at] = state
    getattr(layer, f"is_{name}_initialized")[at] = True
    layer.has_previous_state[at] = True
    if name == "conv_states":
        layer.conv_kernel_size[at] = state.shape[-1]


class _KeysAndValues(CacheLayerMixin):
    """One attention layer's part of the cache. `update` gives all positions, and a mask hides those not to be seen."""

    is_compileable = True
    is_sliding = False
    exchanges: list[Callable[[torch.Tensor], torch.Tensor]]
    length: Length

    def __init__(self) -> None:
        CacheLayerMixin.__init__(self)  # type: ignore[no-untyped-call]
        self.is_initialized = True

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: this cache's memory exists from the start."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        exchange_keys, exchange_values = self.exchanges
        return exchange_keys(key_states), exchange_values(value_states)

    def get_seq_length(self) -> int:
        return self.length()

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> NoReturn:
        raise refusal("it builds an attention mask of its own")


class _Hybrid(_KeysAndValues, LinearAttentionLayer):  # type: ignore[no-untyped-call]
    """The part of a layer that has both attention and recurrent state."""


_LAYER_CLASSES: dict[tuple[bool, bool], Callable[[], Any]] = {
    (True, False): _KeysAndValues,
    (False, True): LinearAttentionLayer,
    (True, True): _Hybrid,
}
