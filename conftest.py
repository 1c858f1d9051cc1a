"""What all test folders share. It must import on a serving host: Python 3.10, and no torch."""

import collections
import importlib.util
import os
import sys

import pytest

# Each tape is verified after each pass, and the reference backend checks each access and integer of the generated
# kernels. The tests' subprocesses inherit the setting.
os.environ.setdefault("KERNEL_LENS_SANITIZE", "1")
os.environ.setdefault("KERNEL_LENS_CHECK_SPEED", "0")  # No test measures time.

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run all cases of the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        _skip_slow_cases(items)
    _skip_without_gpu(items)


def _skip_slow_cases(items):
    """Cases on the GPU are never left out: it is the interpreter that is slow.

    With stacked parameters, a `keep_every` must share no factor with the inner counts, or some values never run.
    """
    cases = collections.Counter()
    for item in items:
        if (slow := item.get_closest_marker("slow")) and not item.get_closest_marker("gpu"):
            every = slow.kwargs.get("keep_every")
            if every is None or cases[item.function] % every:
                item.add_marker(pytest.mark.skip(reason="is slow: pass --slow"))
            cases[item.function] += 1


def _skip_without_gpu(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not on_gpu:
        return
    from kl_core import check_driver

    finding = check_driver()
    if not finding.ok:
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs an NVIDIA GPU: {finding.detail}"))


def pytest_runtest_teardown(item):
    """A fault on the GPU would fail each later test of this process, so it ends. xdist starts another."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if hasattr(item.config, "workerinput"):
            os._exit(1)
        pytest.exit(f"{item.nodeid} ended the CUDA context: {error}", returncode=1)


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, and parallel workers out of each other's."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("KERNEL_LENS_CACHE_DIR"):
            patch.setenv("KERNEL_LENS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache of this test's own, which does not exist yet."""
    monkeypatch.setenv("KERNEL_LENS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers, whichever tests its process has run before."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
