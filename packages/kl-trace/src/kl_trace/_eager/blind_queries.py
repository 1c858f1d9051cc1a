"""Gives a query that may see no key, as left padding makes, the result of PyTorch's own definition of attention.

PyTorch's fused kernels disagree on such a row: one gives zeros, another NaN, and another ignores the mask. A bundle
follows the definition. With those rows settled, all that a model computes from them can be compared as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches

# Models hide a key by adding -inf, the lowest float, -1e9 or -1e4, which bfloat16 rounds to this.
_HIDDEN = -9984.0
# The definition holds all scores in memory, so it gets this many queries at a time.
_QUERIES_AT_ONCE = 128


class BlindQueries(TorchFunctionMode):
    """While this mode is installed, a query that sees no key gets the result of attention's definition.

    `met` says whether there has been such a query.
    """

    def __init__(self) -> None:
        super().__init__()
        self.met = False

    def install(self, patches: Patches) -> None:
        patches.enter_context(self)
        patches.wrap(targets.ATTENTION, self._attend)  # A mode does not see the calls in PyTorch's own layers.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] == "scaled_dot_product_attention":
            return self._attend(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _attend(
        self,
        attention: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        result = attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
        if attn_mask is None or not result.numel():
            return result
        mask = _whole_mask(attn_mask, query.shape[-2], key.shape[-2], is_causal)
        visible = mask if mask.dtype == torch.bool else mask > _HIDDEN
        blind = ~visible.any(-1, keepdim=True)
        if not blind.any():
            return result
        self.met = True
        blind_rows = blind.reshape(-1, query.shape[-2]).any(0).nonzero()[:, 0]
        for rows in blind_rows.split(_QUERIES_AT_ONCE):
            with sdpa_kernel(SDPBackend.MATH):
                defined = attention(query[..., rows, :], key, value, mask[..., rows, :], **options)
            result[..., rows, :] = torch.where(blind[..., rows, :], defined, result[..., rows, :])
        return result


def _whole_mask(mask: Tensor, queries: int, keys: int, is_causal: bool) -> Tensor:
    """The mask with a row for each query, and with what `is_causal` hides."""
    mask = mask.expand(*mask.shape[:-2], queries, keys)
    if not is_causal:
        return mask
    later = mask.new_ones(queries, keys, dtype=torch.bool).triu(1)
    return mask.masked_fill(later, False if mask.dtype == torch.bool else -torch.inf)
