"""The backend "reference": the real graph and plugin on ONNX Runtime's CPU provider, with no GPU."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Sequence

from kernel_lens._reference.driver import ReferenceDriver, attach_driver
from kl_core import (
    BackendRecord,
    BuildRequest,
    Bundle,
    Finding,
    HostRunner,
    IndexFaults,
    Runner,
    Shape,
    Step,
    holding_ctrl_c,
)


class ReferenceBackend:
    """The backend that needs no GPU."""

    name = "reference"
    schema_version = 2
    automatic = False

    def check(self) -> list[Finding]:
        if importlib.util.find_spec("kl_ort") is None:
            fix = "Install kernel-lens with its ort extra: `pip install '.[ort]'` in the checkout."
            return [Finding("kl-ort", False, "not installed", need, fix) for need in ("build", "run")]
        import kl_ort

        return [kl_ort.check_compiler(), kl_ort.check_runtime()]

    def build(self, request: BuildRequest) -> BackendRecord:
        import kl_ort

        return kl_ort.OrtBackend().build(request)

    def load(self, bundle: Bundle) -> Runner:
        return HostRunner(bundle, _Executor(bundle), in_memory_order=True)


class _Executor:
    """ONNX Runtime's CPU provider, with a plugin whose launches go to the interpreter."""

    alignment = 16
    aliases = True
    not_capturable: str | None = None

    def __init__(self, bundle: Bundle) -> None:
        import kl_ort
        from kl_trace import graph_for_cpu

        # The swap of the driver lasts for the process, so it never touches the onnx backend's copy.
        record = bundle.manifest.backends.get(ReferenceBackend.name, BackendRecord())
        if record.libraries:
            library = bundle.file(record.libraries[0])
        else:
            library = kl_ort.build_plugin(bundle.manifest.kernels, bundle.path)
        self._driver = attach_driver(library, bundle)
        self._session = kl_ort.SessionExecutor(bundle, library, None, graph=graph_for_cpu(bundle.graph_in_memory_order))
        self._faults = IndexFaults.of(bundle.manifest, library, None)

    def prepare(self, shapes: Sequence[Shape]) -> Step:
        return _Step(self._session.prepare(shapes), self._driver, self._faults)

    def close(self) -> None:
        self._session.close()
        if self._faults is not None:
            self._faults.close()


class _Step:
    """A step of the CPU provider. After each run, it raises what the launches have reported."""

    def __init__(self, step: Step, driver: ReferenceDriver, faults: IndexFaults | None) -> None:
        self._step = step
        self._driver = driver
        self._faults = faults

    def enqueue(self, addresses: Sequence[int]) -> None:
        with holding_ctrl_c():  # ctypes would drop one that came as the plugin calls the driver.
            self._run(addresses)

    def _run(self, addresses: Sequence[int]) -> None:
        try:
            with contextlib.nullcontext() if self._faults is None else self._faults.reporting():
                self._step.enqueue(addresses)
        finally:
            try:
                self._driver.raise_pending()
            finally:
                if self._faults is not None:
                    self._faults.raise_pending()

    def close(self) -> None:
        self._step.close()
