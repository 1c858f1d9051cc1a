"""Finds and reads the files of a checkpoint, and names the one that keeps it from loading."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils.hub import cached_file

from kl_core import KernelLensError, UsageError

_LFS_POINTER = b"version https://git-lfs"
_TEXT_FILES = (
    *("config.json", "adapter_config.json", "*.index.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
)
_BINARY_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "tokenizer.model")


def find_file(source: str, name: str) -> Path | None:
    """The file `name` in a folder or in a repository on the Hub, or None if there is no such file."""
    if Path(source).is_dir():
        file = Path(source, name)
        return file if file.exists() or file.is_symlink() else None
    try:
        found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{source} is no folder, and the Hugging Face Hub does not give it: {error}",
            "Name a checkpoint's folder, a model on the Hub, or a factory as module:function.",
        ) from error
    return None if found is None else Path(found)


def read_json(file: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be read as JSON: {error}.", f"Correct {file.name}.") from None
    if not isinstance(found, dict):
        raise UsageError(f"{file} holds no JSON object.", f"Write its settings as {{...}} in {file.name}.")
    return found


@contextlib.contextmanager
def loading(source: str, part: str) -> Iterator[None]:
    """Turn a library's error inside the block into one that names the damaged file, or else the `part` being loaded.

    The libraries' own errors seldom say which file they were reading, so each file of `source` is checked after one.
    """
    try:
        yield
    except KernelLensError:
        raise
    except Exception as error:
        for pattern in (*_TEXT_FILES, *_BINARY_FILES):
            for file in sorted(Path(source).glob(pattern)):
                _require_sound(file)
        raise UsageError(
            f"The {part} of {source} cannot be loaded: {error}",
            "Check that its files are whole, as save_pretrained writes them.",
        ) from error


def _require_sound(file: Path) -> None:
    try:
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UsageError(
                    f"{file} is a pointer of Git LFS, and not the file itself.", "Run `git lfs pull` in its folder."
                )
        if file.suffix == ".safetensors":
            with safe_open(file, "pt"):
                pass
        elif file.suffix == ".json":
            json.loads(file.read_text(encoding="utf-8"))
        elif file.suffix == ".jinja":
            file.read_text(encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{file} cannot be read: {error}.", f"Copy or download {file.name} again.") from None
    except ValueError as error:
        raise UsageError(
            f"{file} cannot be read: {error}.", f"Correct {file.name}, and save it as UTF-8 with no byte order mark."
        ) from None
