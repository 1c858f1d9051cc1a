"""One instance of a model, as the server describes it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kl_core._cuda.driver import get_gpu
from kl_core._model import LoadedModel
from kl_core._run.runner import Runner
from kl_core._run.runner_group import RunnerGroup
from kl_core._store.bundle import Bundle
from kl_core.triton_server._python_model import BACKEND_PARAMETER, BUNDLE_FOLDER


class Instance:
    """One instance of a model in the server.

    `arguments` are those that the Python backend gives to `initialize`.
    """

    def __init__(self, arguments: Mapping[str, str]) -> None:
        self.config: dict[str, Any] = json.loads(arguments["model_config"])
        self.backend: str | None = self.config.get("parameters", {}).get(BACKEND_PARAMETER, {}).get("string_value")
        self.bundle = Bundle.open(Path(arguments["model_repository"], arguments["model_version"], BUNDLE_FOLDER))
        on_gpu = arguments["model_instance_kind"] == "GPU"
        self._gpu = get_gpu(int(arguments["model_instance_device_id"])) if on_gpu else None

    def on_device(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, this thread's calls run on the instance's GPU."""
        return contextlib.nullcontext() if self._gpu is None else self._gpu.current()

    def load_graphs(self, model: LoadedModel) -> None:
        """Load each graph now, and not at its first request.

        So a broken model never reports that it is ready, and a later export cannot replace files that it still needs.
        """
        for method in model.methods:
            _load(model.runner(self.backend, method))


def _load(runner: Runner) -> None:
    if isinstance(runner, RunnerGroup):
        for each in runner.runners:
            _load(each)
    else:
        runner.warm_up([])
