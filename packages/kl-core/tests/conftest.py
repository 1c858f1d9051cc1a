"""Loads the model of `stand_in_cuda` on its driver."""

import collections
import weakref

import cuda.bindings
import pytest

import handmade
import stand_in_cuda
from kl_core import CudaRunner, DeviceArray, cuda_driver, get_gpu
from kl_core._arrays import device_array
from kl_core._cuda import copy_kernels
from stand_in_model import SIGNATURE, Model


@pytest.fixture
def driver(monkeypatch):
    made, arrays = stand_in_cuda.Driver(), weakref.WeakSet()
    monkeypatch.setattr(cuda.bindings, "driver", made)
    monkeypatch.setattr(device_array, "_spare", collections.deque())
    monkeypatch.setattr(DeviceArray, "__setattr__", lambda *a: (arrays.add(a[0]), object.__setattr__(*a))[1])
    cuda_driver.cache_clear(), get_gpu.cache_clear(), copy_kernels._module.cache_clear()
    yield made
    made.finish()
    for array in list(arrays):  # No later test may be handed its memory.
        vars(array)["address"] = 0
    cuda_driver.cache_clear(), get_gpu.cache_clear(), copy_kernels._module.cache_clear()


@pytest.fixture
def executor(driver):
    return stand_in_cuda.Executor(driver)


@pytest.fixture
def model(driver, executor, tmp_path):
    bundle = handmade.seal(tmp_path, signature=SIGNATURE)
    bundle.file("state/0.bin").write_bytes(bytes(8))
    made = Model(CudaRunner(bundle, executor.open))
    yield made
    made.check()
    made.runner.close()
    assert not driver.graphs and not driver.executables and not executor.steps
