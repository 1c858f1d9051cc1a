"""Runs real engines, in a process that needs only kl-trt and TensorRT.

match BUNDLE CASE...   each CASE folder holds in<i>.npy, out<i>.npy and, for an updated input, after<i>.npy
bind BUNDLE            shows zero-copy and stream order, on a model that gives 2 * x for x[1024]
faults BUNDLE          shows who gets a bad index, on a model that gives 10 * (index + 1) for two indices below 3
version                prints the plugin interface of this TensorRT
"""

import contextlib
import ctypes
import sys
from pathlib import Path

import numpy as np

import kl_trt
from arrays import compare
from kl_core import DTYPES, DeviceArray, RunError, cuda_call, get_gpu
from kl_trt._engine.parts import Parts
from kl_trt._runtime import api_of, import_runtime


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def read(file, dtype):
    return np.load(file).view(DTYPES[dtype].numpy())


def match(path, *cases):
    with kl_trt.load(path) as model:
        signature, kept = model.bundle.manifest.signature, []
        # Two rounds run plainly, the second with a capture, and the third replays at other addresses.
        for turn, case in ((turn, Path(case)) for turn in range(3) for case in cases):
            arrays = [read(case / f"in{at}.npy", tensor.dtype) for at, tensor in enumerate(signature.inputs)]
            inputs = tuple(map(DeviceArray.from_numpy, arrays))
            model.reset_state()
            outputs = model.run(inputs)
            kept.append((inputs, outputs))
            for at, output in enumerate(outputs if isinstance(outputs, tuple) else (outputs,)):
                compare(output.numpy(), read(case / f"out{at}.npy", output.dtype), f"{case.name}, run {turn}, out{at}")
            for at, (given, before) in enumerate(zip(inputs, arrays, strict=True)):
                after = case / f"after{at}.npy"
                expected = read(after, given.dtype) if after.exists() else before
                compare(given.numpy(), expected, f"{case.name}, run {turn}, in{at}")
        print(f"not replayed: {model.runner().why_not_replayed}")


def bind(path):
    data = np.arange(1024, dtype=np.float32)
    with get_gpu(0).current(), kl_trt.load(path) as model:
        library = ctypes.CDLL(str(model.bundle.file(Parts.of(model.bundle, api_of(import_runtime())).library)))
        seen = []

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64))
        def observer(event):
            seen.append((ctypes.string_at(event[0]).decode(), set((ctypes.c_uint64 * 2).from_address(event[4]))))

        source = DeviceArray.from_numpy(data)
        library.kl_set_observer(observer)
        output = model.run(Foreign(source))
        library.kl_set_observer(None)
        assert seen == [(model.bundle.manifest.launches[0].node, {source.address, output.address})] * 2, seen
        compare(output.numpy(), 2 * data, "zero-copy")

        # The stream sleeps and then fills the input, so only a run that is ordered on it sees the data.
        stream, sleep = int(cuda_call("cuStreamCreate", 1)), ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        for turn, mode in enumerate([model.runner().plainly, model.runner().plainly, *[contextlib.nullcontext] * 3]):
            late = DeviceArray.from_numpy(np.zeros_like(data), stream=stream)
            assert sleep(ctypes.c_void_p(stream), ctypes.CDLL(None).usleep, ctypes.c_void_p(100_000)) == 0
            cuda_call("cuMemcpyDtoDAsync", late.address, source.address, source.nbytes, stream)
            with mode():
                result = model.run(Foreign(late), stream=stream)
            compare(result.numpy(), 2 * data, f"stream order, run {turn}")
            data = data + 1
            source.upload(data)
    print("passed")


def error_of(call, *arguments):
    try:
        call(*arguments)
    except RunError as error:
        return error.cause
    return ""


def faults(path):
    with kl_trt.load(path) as model:
        for index in range(3, 10):  # Plain, captured and replayed.
            bad, good = (DeviceArray.from_numpy(np.array([0, last], np.int32)) for last in (index, 2))
            assert f"index {index} is out of range" in error_of(model, bad)
            bound = model.bind((bad,))
            bound()
            assert model(good).numpy().tolist() == [10, 30]
            assert f"index {index} is out of range" in error_of(bound.check)
        assert model.runner().why_not_replayed is None
    print("passed")


def version():
    print(api_of(import_runtime()).name)


if __name__ == "__main__":
    {"match": match, "bind": bind, "faults": faults, "version": version}[sys.argv[1]](*sys.argv[2:])
    assert "torch" not in sys.modules
