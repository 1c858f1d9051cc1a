"""PyTorch's own samples of its operators, on ordinary, large and non-finite values, as plain graphs and as kernels.

Each shard is a process of its own, so a crash or a hang fails one test and shows where it happened.
"""

import math
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

SHARDS, SECONDS = 16, 840
REFUSED = {
    # The data decides the size or the number of the results, in a way that no graph can follow.
    *("tensor_split", "unique", "unique_consecutive", "nn.functional.ctc_loss"),
    # They update running statistics.
    *("native_batch_norm", "nn.functional.batch_norm", "nn.functional.instance_norm"),
    # They have neither a rule nor an ONNX form.
    *("as_strided_scatter", "digamma", "frexp", "histogram", "histogramdd", "i0", "igamma", "igammac", "mode"),
    *("nn.functional.pdist", "nn.functional.linear_cross_entropy.chunked", "norm.nuc"),
    # Some calls have none: singular values need a factorisation.
    *("linalg.matrix_norm", "linalg.norm"),
}
"""OpInfo's names of the operators of which a sample may be refused. A name covers its variants."""


def is_listed(name):
    return name in REFUSED or name.rpartition(".")[0] in REFUSED


def check_shard(index, count, backend):
    command = [sys.executable, "-u", "-m", "opinfo", "--backend", backend, "--shard", str(index), str(count)]
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [*command, "--seconds", os.environ.get("KL_TEST_OPINFO_SECONDS", str(SECONDS))],
        env=variables,
        capture_output=True,
        text=True,
    )
    rows = [line.split("\t") for line in done.stdout.splitlines() if "\t" in line]
    if unreplayed := sorted({f"{row[3]} {row[4]}" for row in rows if row[0] == "unreplayed"}):
        warnings.warn(f"Right, but not replayed: {unreplayed}", stacklevel=1)
    faults = [row for row in rows if row[0] in ("wrong", "failed") or (row[0] == "refused" and not is_listed(row[1]))]
    report = [" | ".join(row) for row in faults]
    if done.returncode:
        report += [f"It ended with {done.returncode} after {len(rows)} samples:", done.stderr.rpartition("Next, ")[2]]
    if report:
        pytest.fail("\n".join(report), pytrace=False)
    ran = {(row[2], row[3]) for row in rows if row[0] in ("right", "unreplayed")}
    assert len(ran) == 6, "Each of three dtypes must have taken both paths."


def test_a_few_operators():
    check_shard(0, 48, "reference")


@pytest.mark.skipif(not os.environ.get("KL_TEST_OPINFO"), reason="takes a quarter of an hour: set KL_TEST_OPINFO=1")
@pytest.mark.parametrize("index", range(SHARDS))
def test_all_operators(index):
    check_shard(index, SHARDS, "reference")


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(SHARDS))
def test_all_operators_on_the_gpu(index):
    check_shard(index, SHARDS, "onnx")


@pytest.mark.parametrize(("at", "number"), [(0, -3e38), (0, math.nan), (1, 0.0), (2, 1.001), (3, math.inf)])
def test_the_comparison_sees_one_wrong_element(at, number):
    import torch

    from opinfo.compare import difference

    def sample(x):
        return [x.clone()]

    sample.info = SimpleNamespace(name="clone")
    given = torch.tensor([-math.inf, math.nan, 1.0, 3e4, 2.0])
    found = given.clone()
    assert difference(sample, [given], [found], [given], "cpu") is None
    found[at] = number
    assert "1 of 5 wrong" in difference(sample, [given], [found], [given], "cpu")
