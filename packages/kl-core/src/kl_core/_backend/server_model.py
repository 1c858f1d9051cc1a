"""What a backend implements so that Triton Inference Server can run its files with no Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from kl_core._store.bundle import Bundle

THROUGH_PYTHON = 'export with format="triton-server-python" (--format triton-server-python)'
"""The end of a remedy, for a model that the server's own backends cannot run."""


@dataclass(frozen=True)
class ServerModel:
    """A backend's part of a model in the server's repository.

    `files` has the places of the bundle's files in the model's folder, and `config` has lines of `config.pbtxt`.
    """

    files: Mapping[str, str]
    config: Sequence[str]


@runtime_checkable
class ExportsToServer(Protocol):
    """A backend whose runtime is also one of the server's."""

    def server_model(self, bundle: Bundle, served_from: Path) -> ServerModel:
        """Describe the model that the server will see at `served_from`. The backend's libraries lie at its top."""


def config_string(text: str) -> str:
    """A text as a string of `config.pbtxt`, which is in protobuf's text format."""
    escaped = ""
    for byte in text.encode(errors="backslashreplace"):
        if 32 <= byte < 127 and chr(byte) not in '"\\':
            escaped += chr(byte)
        else:
            escaped += f"\\{byte:03o}"
    return f'"{escaped}"'
