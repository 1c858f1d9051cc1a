"""The versions of PyTorch and Triton that are tested, and the warning or error that a user of another one gets."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
from collections.abc import Iterator
from dataclasses import dataclass

from kl_core import TraceError, logger


@dataclass(frozen=True)
class Requirement:
    """A library whose private parts the tracer uses. `tested` has its release series, oldest first."""

    title: str
    module: str
    tested: tuple[str, ...]

    @property
    def version(self) -> str:
        declared = getattr(importlib.import_module(self.module), "__version__", None)
        return str(declared or importlib.metadata.version(self.module))

    @property
    def is_tested(self) -> bool:
        return ".".join(self.version.split(".")[:2]) in self.tested

    @property
    def remedy(self) -> str:
        return (
            f"Install a tested version of {self.title} ({', '.join(self.tested)}), "
            f"such as with `pip install '{self.module}=={self.tested[-1]}.*'`."
        )

    @contextlib.contextmanager
    def required(self) -> Iterator[None]:
        """Turn a missing import or attribute inside the block into an error that says which version to install."""
        version = self.version
        try:
            yield
        except (ImportError, AttributeError) as error:
            cause = f"{self.title} {version} lacks something that kernel-lens needs: {error}."
            raise TraceError(cause, self.remedy) from error


TORCH = Requirement("PyTorch", "torch", ("2.11", "2.13", "2.14", "2.16"))
TRITON = Requirement("Triton", "triton", ("3.6", "3.8", "3.9"))
REQUIREMENTS = (TORCH, TRITON)


@functools.cache
def warn_if_untested(library: Requirement) -> None:
    """Log a warning, once in a process, if the installed version is not one of the tested."""
    if not library.is_tested:
        logger.warning(
            "%s %s is not tested with kernel-lens. If the model is refused or fails its check: %s",
            library.title,
            library.version,
            library.remedy,
        )
