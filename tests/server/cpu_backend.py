"""A third party's backend for models with no kernel. Unlike `reference`, it needs no PyTorch, and so loads quickly."""

import kl_ort
from kl_core import BackendRecord, HostRunner


class CpuBackend:
    name, schema_version, automatic = "cpu", 2, False

    def check(self):
        return [kl_ort.check_runtime()]

    def build(self, request):
        assert not request.manifest.kernels
        return BackendRecord()

    def load(self, bundle):
        return HostRunner(bundle, kl_ort.SessionExecutor(bundle, None, None))


def install(folder):
    """Register it for processes that have `folder` on their path."""
    (metadata := folder / "cpu_backend-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: cpu-backend\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[kernel_lens.backends]\ncpu = {__name__}:CpuBackend\n")
