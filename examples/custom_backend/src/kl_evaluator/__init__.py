"""The backend "evaluator". Its imports are light, because listing the backends imports this module."""

from __future__ import annotations

import importlib.util

from kl_core import BackendRecord, BuildError, BuildRequest, Bundle, Finding, HostRunner, Runner


class EvaluatorBackend:
    name = "evaluator"
    schema_version = 2
    automatic = False  # Nobody should get so slow a backend unasked.

    def check(self) -> list[Finding]:
        found = {name: importlib.util.find_spec(name) is not None for name in ("onnx", "kl_trace")}
        return [
            Finding(name, ok, "installed" if ok else "not installed", "run", "Install kernel-lens on this host.")
            for name, ok in found.items()
        ]

    def build(self, request: BuildRequest) -> BackendRecord:
        """It runs the neutral graph, so it writes nothing. It only refuses what it could not run."""
        for spec in request.manifest.kernels:
            params = (param for variant in spec.variants for param in variant.params)
            if spec.scratch is not None or any(param.kind == "tensor_map" for param in params):
                raise BuildError(
                    f"Kernel {spec.name!r} uses TMA descriptors, which the evaluator backend lacks.",
                    'Use backends="reference".',
                )
        return BackendRecord()

    def load(self, bundle: Bundle) -> Runner:
        from kl_evaluator._executor import GraphExecutor

        bundle.built(self.name)
        return HostRunner(bundle, GraphExecutor(bundle))
