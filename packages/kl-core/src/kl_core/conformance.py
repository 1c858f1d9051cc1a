"""What every backend must do, as test methods that pytest collects from a subclass.

This module holds the rules and the expected numbers, and needs only numpy. Compiling its two sample
models takes PyTorch, so authors subclass `kernel_lens.testing.BackendSuite`, which adds that.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from kl_core._arrays.device_array import DeviceArray
from kl_core._backend.registry import get_backend
from kl_core._errors import InputError, KernelLensError, UsageError
from kl_core._findings import Finding
from kl_core._run.cuda_runner import CudaRunner
from kl_core._run.runner import Runner
from kl_core._store.bundle import GRAPH, MANIFEST, WEIGHT_PROGRAM, WEIGHTS, Bundle
from kl_core._store.export import export_bundle

__all__ = ["MAX_ROWS", "WEIGHT", "Sample", "Suite"]

Sample = Literal["layers", "stateful"]
"""With `x` of float32 (rows, 8), and rows from 1 to `MAX_ROWS`:

"layers" takes `x`, and gives {"y": y, "top": y.max(1)} for y = 2 * relu((3 * x) @ WEIGHT).
"stateful" takes `x`, doubles it in place, halves a state of eight ones, and gives their sum.
Each multiplication by a number is a Triton launch.
"""

MAX_ROWS = 100
WEIGHT = (np.arange(8 * 64, dtype=np.float32).reshape(8, 64) % 7 - 3) / 4

Array = np.ndarray[Any, Any]


def _rows(count: int, seed: int = 0) -> Array:
    """Small whole numbers, so that every sum is exact in any order, and in TF32."""
    return np.random.default_rng(seed).integers(-8, 9, (count, 8)).astype(np.float32)


def _assert_equal(actual: Any, expected: Array, what: str) -> None:
    actual = actual.numpy() if isinstance(actual, DeviceArray) else actual
    assert isinstance(actual, np.ndarray), f"{what} is a {type(actual).__name__}, and the inputs were numpy's"
    np.testing.assert_array_equal(actual, expected, err_msg=what, strict=True)


def _assert_layers(result: Any, x: Array) -> None:
    assert isinstance(result, dict) and list(result) == ["y", "top"], "the result is not nested as the module's"
    y = 2 * np.maximum((3 * x) @ WEIGHT, 0)
    _assert_equal(result["y"], y, f"y for {len(x)} rows")
    _assert_equal(result["top"], y.max(1), f"top for {len(x)} rows")


def _assert_stateful(runner: Runner, state: float) -> None:
    """Run the sample "stateful" once. Each element of its state must then be `state`."""
    x = _rows(3)
    _assert_equal(runner.run((x,)), 2 * _rows(3) + np.float32(state), f"the result with the state {state}")
    _assert_equal(x, 2 * _rows(3), "the updated input")


@contextlib.contextmanager
def _refused(kind: type[KernelLensError], what: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert error.cause and error.remedy, f"the error for {what} lacks a cause or a remedy"
    else:
        raise AssertionError(f"{what} raised no {kind.__name__}")


def _files(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Suite:
    """A subclass sets `backend` to the entry point's name, and implements `compile_sample`."""

    backend: ClassVar[str]

    def compile_sample(self, sample: Sample) -> Bundle:
        """That model, built for this backend alone."""
        raise NotImplementedError("Subclass kernel_lens.testing.BackendSuite, which compiles the samples.")

    def _load(self, sample: Sample) -> contextlib.closing[Runner]:
        return contextlib.closing(get_backend(self.backend).load(self.compile_sample(sample)))

    def test_it_says_what_it_needs(self) -> None:
        backend = get_backend(self.backend)
        assert isinstance(backend.automatic, bool), "automatic is no bool"
        for finding in backend.check():
            assert isinstance(finding, Finding) and finding.needed_to in ("build", "run"), f"{finding} is no Finding"
            assert finding.subject and finding.detail and (finding.ok or finding.fix), f"{finding} is incomplete"

    def test_it_writes_only_into_its_folder(self) -> None:
        bundle = self.compile_sample("layers")
        for name in bundle.manifest.files:
            neutral = name in (GRAPH, WEIGHTS, WEIGHT_PROGRAM, MANIFEST) or name.startswith(("kernels/", "state/"))
            assert neutral or name.startswith(f"{self.backend}/"), f"{name} is outside its folder"
        record = bundle.built(self.backend)
        assert set(record.libraries) <= set(bundle.manifest.files), "its record lists a library that it did not write"
        assert not any(text.startswith("/") for text in record.settings.values()), "a setting is an absolute path"

    def test_it_is_right_across_the_range(self) -> None:
        with self._load("layers") as runner:
            for seed, count in enumerate([6, 1, MAX_ROWS, 33, 6, 6, 6]):
                x = _rows(count, seed)
                _assert_layers(runner.run((x,)), _rows(count, seed))
                _assert_equal(x, _rows(count, seed), "the input after a run")

    def test_a_result_outlives_the_next_run(self) -> None:
        with self._load("layers") as runner:
            results = [runner.run((_rows(5, seed),)) for seed in range(4)]
        for seed, result in enumerate(results):
            _assert_layers(result, _rows(5, seed))

    def test_it_takes_strided_inputs(self) -> None:
        with self._load("layers") as runner:
            for x in (_rows(10)[::2], np.asfortranarray(_rows(7))):
                _assert_layers(runner.run((x,)), x)

    def test_it_refuses_what_it_was_not_compiled_for(self) -> None:
        wrong = {
            "too many rows": (_rows(MAX_ROWS + 1),),
            "another fixed size": (_rows(4)[:, :7],),
            "another dtype": (_rows(4).astype(np.float64),),
            "a second input": (_rows(4), _rows(4)),
        }
        with self._load("layers") as runner:
            for what, inputs in wrong.items():
                with _refused(InputError, what):
                    runner.run(inputs)
            _assert_layers(runner.run((_rows(4),)), _rows(4))

    def test_it_updates_inputs_and_keeps_state(self) -> None:
        with self._load("stateful") as runner, self._load("stateful") as other:
            _assert_stateful(runner, 0.5)
            _assert_stateful(runner, 0.25)
            _assert_stateful(other, 0.5)
            runner.reset_state()
            _assert_stateful(runner, 0.5)

    def test_a_bound_call_sees_new_contents(self) -> None:
        with self._load("layers") as runner:
            x: Any = DeviceArray.from_numpy(_rows(9)) if isinstance(runner, CudaRunner) else _rows(9)
            bound = runner.bind((x,))
            for seed in range(4):
                if isinstance(x, DeviceArray):
                    x.upload(_rows(9, seed))
                else:
                    np.copyto(x, _rows(9, seed))
                _assert_layers(bound(), _rows(9, seed))

    def test_threads_may_share_a_runner(self) -> None:
        inputs = [_rows(1 + seed % 3, seed) for seed in range(16)]
        with self._load("layers") as runner, ThreadPoolExecutor(4) as pool:
            for x, result in zip(inputs, pool.map(lambda x: runner.run((x,)), inputs), strict=True):
                _assert_layers(result, x)

    def test_an_export_runs_and_stays_unchanged(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = export_bundle(self.compile_sample("layers"), Path(scratch, "a bundle"))
            before = _files(folder)
            with contextlib.closing(get_backend(self.backend).load(Bundle.open(folder))) as runner:
                _assert_layers(runner.run((_rows(5),)), _rows(5))
            assert _files(folder) == before, "loading or running changed the bundle"

    def test_a_closed_runner_says_so(self) -> None:
        with self._load("layers") as runner:
            runner.run((_rows(2),))
            runner.close()
            with _refused(UsageError, "a run after close"):
                runner.run((_rows(2),))
