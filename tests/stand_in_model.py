"""The model of `stand_in_cuda`, as tests call it."""

import dataclasses

import numpy as np

import handmade
from kl_core import DeviceArray, IndexFaults, Tree, Update, cuda_call, get_gpu

STREAMS = (0, 21, 22)
SIGNATURE = dataclasses.replace(
    handmade.manifest().signature, kwargs=Tree("dict"), updates=(Update("calls_next", 1, in_place=True),)
)


class Model:
    """It remembers what each call should give, and `check` compares."""

    def __init__(self, runner):
        self.runner, self.calls, self.results = runner, 0, []
        self.values = np.random.default_rng(0)

    def __call__(self, size, stream=0):
        x = self.values.random(size, np.float32)
        self.expect(self.runner.run((DeviceArray.from_numpy(x, stream=stream),)), x)

    def expect(self, result, x):
        self.results.append((result, 2 * x + self.calls))
        self.calls += 1

    def check(self):
        while self.results:  # The last first, so that only the runner's own waits put them in order.
            result, expected = self.results.pop()
            np.testing.assert_allclose(result.numpy(), expected, rtol=1e-6)


def replay(driver, graph, stream):
    executable = cuda_call("cuGraphInstantiate", graph, 0)
    cuda_call("cuGraphLaunch", executable, stream)
    driver.finish()
    cuda_call("cuGraphExecDestroy", executable), cuda_call("cuGraphDestroy", graph)


def make_checking(executor):
    """From its next load on, the model reports a negative input as an index."""
    manifest = dataclasses.replace(handmade.manifest(), index_checks=("embedding at model.py:3",))
    executor.faults = IndexFaults(manifest, None, get_gpu(0))
