"""Maps the names in PEFT's files to the model's, and checks that an adapter can replace the compiled one."""

from __future__ import annotations

import collections
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from kl_core._errors import InputError

_CONFIG_FILE = "adapter_config.json"
# PEFT leaves the adapter's name out of its files: `lora_A.default.weight` is `lora_A.weight` there.
_LEFT_OUT = (
    re.compile(r"(?<=\.lora_magnitude_vector)\.([^.]+)\.weight$"),
    re.compile(r"\.modules_to_save\.([^.]+)"),
    re.compile(r"(?:(?<=\.lora_[AB])|(?<=\.lora_embedding_[AB]))\.([^.]+)"),
)
# These settings change no result in inference, or show in the names and the shapes of the adapter's tensors.
_NOT_COMPARED = (
    *("base_model_name_or_path", "revision", "auto_mapping", "task_type", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
)
# Other ways to start an adapter, such as "pissa", change the base model's weights when PEFT loads it.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
# A config that lacks one of these settings, as those of older releases of PEFT do, gets this value from PEFT.
_DEFAULTS = {
    "lora_alpha": 8,
    "use_rslora": False,
    "alpha_pattern": {},
    "init_lora_weights": True,
    "alora_invocation_tokens": None,
}
_COMPILE = "Compile the model with this adapter."


def adapter_settings(config: Mapping[str, Any]) -> dict[str, str]:
    """The settings of a PEFT config that the compiled code depends on, each as JSON."""
    settings = {name: value for name, value in config.items() if name not in _NOT_COMPARED}
    if settings.get("init_lora_weights") in _PLAIN_STARTS:
        settings["init_lora_weights"] = True
    return {name: json.dumps(value, sort_keys=True, default=repr) for name, value in settings.items()}


class Adapters:
    """The adapters of a model with these weights. `settings` has the `adapter_settings` of each, by its name."""

    def __init__(self, weights: Iterable[str], settings: Mapping[str, Mapping[str, str]]) -> None:
        self._settings = settings
        self._owners: dict[str, str] = {}
        self._by_saved_name: dict[str, list[str]] = collections.defaultdict(list)
        for name in weights:
            if found := next(filter(None, (pattern.search(name) for pattern in _LEFT_OUT)), None):
                self._owners[name] = found[1]
                self._by_saved_name[name[: found.start()] + name[found.end() :]].append(name)

    def weights_saved_as(self, name: str) -> list[str]:
        """The model's weights that PEFT would save under this name. There is one for each adapter that has it."""
        return self._by_saved_name.get(name, [])

    def require_replacement(self, saved: Collection[str], source: Any) -> None:
        """Refuse an adapter that would not give PEFT's numbers in the place of the compiled one.

        `saved` has the model's names for the tensors that came under PEFT's. `source` is what the user has passed.
        """
        for adapter in {self._owners[name] for name in saved}:
            own = {name for name, owner in self._owners.items() if owner == adapter}
            if missing := own.difference(saved):
                raise InputError(
                    f"The adapter has no tensor for {min(missing)!r}, so a part of the old adapter would stay in use.",
                    _COMPILE,
                )
            compiled = self._settings.get(adapter, {})
            for name, value in _settings_beside(source).items():
                if not _are_equal(value, compiled.get(name, value)):
                    raise InputError(
                        f"The adapter's {_CONFIG_FILE} sets {name} to {value:.60}, and the model was compiled with "
                        f"{compiled[name]:.60}.",
                        _COMPILE,
                    )


def _are_equal(first: str, second: str) -> bool:
    """Whether two texts of JSON have one value, as 16 and 16.0 do."""
    return first == second or bool(json.loads(first) == json.loads(second))


def _settings_beside(source: Any) -> dict[str, str]:
    """The settings of the config in a folder of weights, or beside their file. There are none without such a config."""
    if not isinstance(source, (str, os.PathLike)):
        return {}
    path = Path(source)
    file = (path if path.is_dir() else path.parent) / _CONFIG_FILE
    try:
        return adapter_settings({**_DEFAULTS, **json.loads(file.read_bytes())})
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} cannot be read as a JSON object: {error}.", "Save the adapter again.") from None
