"""The error for a feature whose extra is not installed."""

from __future__ import annotations

from kl_core import UsageError


def missing_package(feature: str, error: ImportError, *, extra: str) -> UsageError:
    """kl-llm is on no package index, so the remedy names its folder."""
    return UsageError(
        f"{feature} needs the package {error.name}.", f"From a checkout: pip install 'packages/kl-llm[{extra}]'"
    )
