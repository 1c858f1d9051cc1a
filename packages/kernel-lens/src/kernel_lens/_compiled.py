"""What `compile` and `load` return."""

from __future__ import annotations

import os

from kl_core import LoadedModel, open_bundle


class CompiledModel(LoadedModel):
    """A compiled model."""


def load(name_or_path: str | os.PathLike[str]) -> CompiledModel:
    """The model that was compiled under this name, or the bundle in this folder. Nothing is compiled."""
    return CompiledModel(open_bundle(name_or_path))
