"""Times a bundle on TensorRT, in a process that needs no torch. It imports from tests/.

    python tensorrt_worker.py BUNDLE CASE.npz [LOCK]

The case holds the inputs as in0, in1, ... and eager's outputs as out0, out1, ... Once the outputs match, this
prints one JSON line: the median microseconds of `run` and of the bound form, each call followed by a device sync.

A deep model does not match element by element. Its case also holds `exact`, the result in a wider type, and the line
then has the error of the bundle and that of eager. Workers that name the same LOCK file take turns to time.
"""

import functools
import json
import statistics
import sys
import time

import gpu_lock
import numpy as np

import kl_trt
from arrays import compare
from kl_core import DTYPES, DeviceArray, cuda_driver, get_gpu

CALLS, FEWEST_CALLS, SECONDS = 300, 15, 0.5
# A deep model whose error is over this many times eager's is wrong.
WRONG_RATIO = 4


def check(outputs, expected):
    outputs = outputs if isinstance(outputs, (tuple, list)) else (outputs,)
    for index, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        compare(output.numpy(), wanted, f"out{index}")


def errors(output, eagers, exact):
    """The relative errors of a deep model's result and of eager's."""
    found = {}
    for label, array in {"run": output.numpy(), "eager": eagers}.items():
        assert array.shape == exact.shape, f"the result has the shape {array.shape}"
        found[label] = float(np.linalg.norm(array.astype(np.float64) - exact) / np.linalg.norm(exact))
    assert found["run"] <= WRONG_RATIO * found["eager"], f"the errors are {found}"
    return found


def median_us(call):
    """The first third of the calls only warm up."""
    synchronize, times = cuda_driver().cuCtxSynchronize, []
    while len(times) < FEWEST_CALLS or (len(times) < CALLS and sum(times) < SECONDS):
        start = time.perf_counter()
        call()
        (status,) = synchronize()
        times.append(time.perf_counter() - start)
        if status:
            sys.exit(f"the GPU failed with {status.name}")
    return round(statistics.median(times[len(times) // 3 :]) * 1e6, 1)


def main(bundle, case, lock=None):
    gpu_lock.share(lock)
    with np.load(case) as arrays:
        given, expected = (
            [arrays[f"{prefix}{at}"] for at in range(sum(name.startswith(prefix) for name in arrays))]
            for prefix in ("in", "out")
        )
        exact = arrays["exact"].astype(np.float64) if "exact" in arrays else None
    with get_gpu(0).current(), kl_trt.load(bundle) as model:
        types = [DTYPES[info.dtype].numpy() for info in model.bundle.manifest.signature.inputs]
        inputs = tuple(DeviceArray.from_numpy(array.view(dtype)) for array, dtype in zip(given, types, strict=True))
        bound = model.bind(inputs)
        run = functools.partial(model.run, inputs)
        facts = {"tensorrt": sys.modules["tensorrt"].__version__}
        with gpu_lock.turn():
            for call in (run, run, run, bound):  # Two plain runs, then replays.
                if exact is None:
                    check(call(), expected)
                else:
                    facts["error"] = errors(call(), expected[0], exact)
            times = {"run_us": median_us(run), "bound_us": median_us(bound)}
        facts["not_replayed"] = model.runner().why_not_replayed
    print(json.dumps({**times, **facts}))


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
