"""Many threads, many loads and a huge tensor."""

import ctypes
import gc
import os
import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import kernel_lens as kl
from production.models import MAX_ROWS, Scaled, rows, scaled

pytestmark = pytest.mark.gpu


def device_mib():
    """This process's share. Where a container hides that, it is the whole GPU's, and these tests must run alone."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout if shutil.which(query[0]) else ""
    if ours := re.findall(rf"^{os.getpid()}, (\d+)$", listed, re.M):
        return sum(map(int, ours))
    print("measuring the whole GPU")
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**20


def usage():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([device_mib(), pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir("/dev/fd"))])


def require_flat(before, after, host_mib=32):
    device, host, files = after - before
    report = f"device memory grew by {device:.1f} MiB, host memory by {host:.1f} MiB, open files by {files:.0f}"
    print(report)
    assert device <= 16, report
    assert host <= host_mib, report
    assert files <= 2, report


class Client:
    """One thread's stream and its requests, which no other thread sends."""

    def __init__(self, module, seed):
        self.stream, self.rng = torch.cuda.Stream(), random.Random(seed)
        inputs = [rows(self.rng.randint(1, MAX_ROWS), 100 * seed + i) for i in range(24)]
        self.requests = [(torch.from_numpy(x).cuda(), torch.from_numpy(module.expected(x)).cuda()) for x in inputs]

    def wrong_results(self, model, calls):
        with torch.cuda.stream(self.stream):
            wrong = torch.zeros((), dtype=torch.int64, device="cuda")
            for _ in range(calls):
                x, expected = self.rng.choice(self.requests)
                result = model.run((x,))
                assert result.shape == expected.shape
                wrong += ~((result - expected).abs().max() <= 1e-4)
            return int(wrong)


def test_8_threads_make_10000_calls_of_mixed_shapes():
    module = Scaled(width=1024)
    model = module.compile("threads", "onnx")
    clients = [Client(module, seed) for seed in range(8)]
    torch.cuda.synchronize()
    with model, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda client: client.wrong_results(model, 500), clients)) == [0] * 8
        before = usage()
        assert list(pool.map(lambda client: client.wrong_results(model, 1250), clients)) == [0] * 8
        require_flat(before, usage())


def test_200_loads_and_closes_leak_nothing():
    module = Scaled(width=16384)  # 2 MiB of weights, so that keeping them would show.
    module.compile("cycles", "onnx").close()
    x, expected = torch.from_numpy(rows(9)).cuda(), torch.from_numpy(module.expected(rows(9))).cuda()

    def cycles(count, keep):
        for _ in range(count):
            with kl.load("cycles") as model:
                for _ in range(4):  # Enough calls for a CUDA graph to be captured.
                    torch.testing.assert_close(model.run((x,)), expected, rtol=1e-5, atol=1e-5)
            keep(model)
        return usage()

    require_flat(cycles(10, id), cycles(200, id), host_mib=2)
    closed = []  # It is `close` that must free them, and not the garbage collector.
    require_flat(usage(), cycles(200, closed.append))


class Triple(torch.nn.Module):
    def forward(self, x):
        return scaled(x, 3)


def test_more_than_2_to_the_31_elements():
    count = 2**31 + 4099
    shapes = ({0: torch.export.Dim("n", min=1, max=count)},)
    x = torch.randint(1, 40, (count,), dtype=torch.int8, device="cuda")
    with kl.compile(Triple(), (x[:5000].clone(),), name="huge", backends=["onnx"], dynamic_shapes=shapes) as model:
        for part in (x, x[:-3], x[:5000]):
            assert torch.equal(model.run((part,)), part * 3), f"{part.numel()} elements"


def test_a_model_runs_on_the_device_of_its_inputs():
    module = Scaled()
    same = [
        i for i in range(torch.cuda.device_count()) if torch.cuda.get_device_name(i) == torch.cuda.get_device_name()
    ]
    if len(same) < 2:
        pytest.skip("needs two equal GPUs")
    with module.compile("devices", "onnx") as model:
        for device in same * 3:
            expected = torch.from_numpy(module.expected(rows(5))).to(device)
            result = model.run((torch.from_numpy(rows(5)).to(device),))
            torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)
