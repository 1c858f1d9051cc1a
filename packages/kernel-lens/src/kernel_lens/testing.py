"""The conformance suite, ready for a backend's own tests."""

from __future__ import annotations

import functools

from kernel_lens._compile import compile
from kl_core import Bundle
from kl_core.conformance import Sample, Suite

__all__ = ["BackendSuite"]


class BackendSuite(Suite):
    """Subclass it under a name that starts with `Test`, and set `backend`. The samples are compiled into the cache."""

    def compile_sample(self, sample: Sample) -> Bundle:
        return _compiled(self.backend, sample)


@functools.cache
def _compiled(backend: str, sample: Sample) -> Bundle:
    from kl_trace import conformance_sample

    name = f"conformance of {backend}: {sample}"
    return compile(**conformance_sample(sample), name=name, backends=backend, validate=False).bundle
