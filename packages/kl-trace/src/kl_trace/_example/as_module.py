"""Gives a compiled model a place in a tree of PyTorch modules."""

from __future__ import annotations

from typing import Any

import torch

from kl_core import LoadedModel


class CompiledModule(torch.nn.Module):
    """A `torch.nn.Module` that runs a compiled model.

    It has no parameters, since the weights are the bundle's, and its results carry no gradient.
    """

    def __init__(self, compiled: LoadedModel, backend: str | None) -> None:
        super().__init__()
        self.compiled = compiled
        self.backend = backend
        self.eval()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.compiled.run(inputs, self.backend, kwargs=kwargs)

    def extra_repr(self) -> str:
        return f"{self.compiled.name!r}, backend={self.backend!r}"
