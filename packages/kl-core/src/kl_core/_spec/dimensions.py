"""What the names of a graph's dynamic dimensions stand for. The graph holds that table among its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping

from kl_core._spec.expr import Expr
from kl_core._spec.serde import decode, encode, parse

_KEY = "kernel_lens.dimensions"
_WHAT = "the graph's dimensions"


def dimensions_as_metadata(dimensions: Mapping[str, Expr]) -> dict[str, str]:
    """Entries for a model's `metadata_props`."""
    return {_KEY: json.dumps(encode(dict(dimensions)), sort_keys=True)}


def dimensions_in(metadata: Mapping[str, str]) -> dict[str, Expr]:
    """The size of each named dimension, from a model's `metadata_props`."""
    return decode(dict[str, Expr], parse(metadata.get(_KEY, "{}"), _WHAT), _WHAT)
