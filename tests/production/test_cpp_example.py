"""examples/cpp, linked against the library in the installed ONNX Runtime wheel."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import kernel_lens as kl
from kl_codegen import find_compiler
from production.models import FEATURES, MAX_ROWS, Scaled, rows

SOURCE = Path(__file__).parents[2] / "examples/cpp/run_model.cc"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not (include := os.environ.get("KL_TEST_ORT_INCLUDE")):
        pytest.skip("set KL_TEST_ORT_INCLUDE to a folder with ONNX Runtime's headers")
    (header,) = Path(include).rglob("onnxruntime_c_api.h")
    folder = tmp_path_factory.mktemp("cpp")
    for library in Path(importlib.util.find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime*"):
        (folder / re.sub(r"(\.so\.1)\..*", r"\1", library.name)).symlink_to(library)
    flags = ["-std=c++17", "-Wall", "-Werror", "-isystem", header.parent, f"-Wl,-rpath,{folder}"]
    subprocess.run([*find_compiler(), *flags, SOURCE, folder / "libonnxruntime.so.1", "-o", folder / "run"], check=True)
    return folder / "run"


def run(program, bundle, x, folder, **variables):
    x.tofile(folder / "input")
    files = [bundle / "model.onnx", *bundle.glob("onnx/*.so"), folder / "input", folder / "output"]
    command = [program, *files, *map(str, x.shape)]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def cuda_libraries(exported):
    """A search path for the CUDA libraries: where this process found them for the same model."""
    with kl.load(exported) as model:
        model.run((rows(1),))
    folders = re.findall(r" (/.*)/lib(?:cudart|cublas|cudnn|cufft|curand|nvrtc)\b", Path("/proc/self/maps").read_text())
    return os.pathsep.join([*dict.fromkeys(folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 37])
def test_it_gives_eagers_numbers(program, exported, cuda_libraries, tmp_path, count):
    done = run(program, exported, rows(count), tmp_path, LD_LIBRARY_PATH=cuda_libraries)
    assert done.returncode == 0, done.stderr
    eager = Scaled()(torch.from_numpy(rows(count)).cuda()).cpu().numpy()
    np.testing.assert_allclose(np.fromfile(tmp_path / "output", np.float32), eager.ravel(), rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_a_shape_outside_the_range_is_an_error(program, exported, cuda_libraries, tmp_path):
    done = run(program, exported, rows(MAX_ROWS + 1), tmp_path, LD_LIBRARY_PATH=cuda_libraries)
    assert done.returncode == 1, done.stderr
    assert f"outside the compiled range 1..{MAX_ROWS}" in done.stderr
    assert not (tmp_path / "output").exists()


def test_with_no_gpu_it_reports_an_error(program, exported, tmp_path):
    done = run(program, exported, np.zeros((2, FEATURES), np.float32), tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1, done.stderr
    assert re.search("^error: .*(cuda|CUDA)", done.stderr, re.MULTILINE), done.stderr
    assert not (tmp_path / "output").exists()
