"""Times a bundle on TensorRT, in a process that needs no torch. It imports from tests/.

    python tensorrt_worker.py BUNDLE CASE.npz

The case holds the inputs as in0, in1, ... and eager's outputs as out0, out1, ... Once the outputs match, this
prints one JSON line: the median microseconds of `run` and of the bound form, each call followed by a device sync.
"""

import json
import statistics
import sys
import time

import numpy as np

import kl_trt
from arrays import compare
from kl_core import DeviceArray, cuda_driver, get_gpu

CALLS, WARM_UP = 200, 100


def check(outputs, expected):
    outputs = outputs if isinstance(outputs, (tuple, list)) else (outputs,)
    for index, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        compare(output.numpy(), wanted, f"out{index}")


def median_us(call):
    synchronize, times = cuda_driver().cuCtxSynchronize, []
    for _ in range(WARM_UP + CALLS):
        start = time.perf_counter()
        call()
        (status,) = synchronize()
        times.append(time.perf_counter() - start)
        if status:
            sys.exit(f"the GPU failed with {status.name}")
    return round(statistics.median(times[WARM_UP:]) * 1e6, 1)


def main(bundle, case):
    with np.load(case) as arrays:
        given, expected = (
            [arrays[f"{prefix}{at}"] for at in range(sum(name.startswith(prefix) for name in arrays))]
            for prefix in ("in", "out")
        )
    with get_gpu(0).current(), kl_trt.load(bundle) as model:
        inputs = tuple(map(DeviceArray.from_numpy, given))
        bound = model.bind(inputs)
        for _ in range(3):  # Two plain runs, then a replay.
            check(model.run(inputs), expected)
        check(bound(), expected)
        times = {"run_us": median_us(lambda: model.run(inputs)), "bound_us": median_us(bound)}
        facts = {"tensorrt": sys.modules["tensorrt"].__version__, "not_replayed": model.runner().why_not_replayed}
    print(json.dumps({**times, **facts}))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
