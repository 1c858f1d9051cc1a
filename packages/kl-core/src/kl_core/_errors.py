"""Every error that kernel-lens raises."""

from __future__ import annotations


class KernelLensError(Exception):
    """The base of all errors. `cause` names the culprit, and `remedy` says what to do."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.remedy}" if self.remedy else self.cause


class UsageError(KernelLensError):
    """An option or a call that makes no sense."""


class InputError(KernelLensError):
    """Inputs that do not fit the compiled model."""


class ExpressionError(KernelLensError):
    """An expression that overflows 64 bits, divides by zero or lacks a symbol."""


class TraceError(KernelLensError):
    """A model that cannot be exported faithfully."""


class BuildError(KernelLensError):
    """A native library or an engine that could not be built."""


class ValidationError(KernelLensError):
    """A compiled model that disagrees with Triton or with eager PyTorch."""


class BundleError(KernelLensError):
    """A bundle that is missing, damaged or made for another host, or that cannot be written."""


class BackendError(KernelLensError):
    """A backend that is unknown, broken or not usable on this host."""


class RunError(KernelLensError):
    """A failure of the runtime or the CUDA driver."""
