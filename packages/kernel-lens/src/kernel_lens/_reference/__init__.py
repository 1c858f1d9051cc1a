"""The backend "reference", at the name that its entry point gives."""

from kernel_lens._reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
