"""What the `model.py` of an export for Triton Inference Server's Python backend derives from.

Only that backend can import this, since it needs the backend's own module.
"""

from kl_core.triton_server._language_model import ServedLanguageModel
from kl_core.triton_server._served_model import ServedModel

__all__ = ["ServedLanguageModel", "ServedModel"]
