"""Builds examples/cpp against the library in the installed ONNX Runtime wheel, and calls it with torch tensors."""

import importlib.util
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from kl_codegen import find_compiler

SOURCE = Path(__file__).parents[1] / "examples/cpp/run_model.cc"
STAND_IN = Path(__file__).parent / "production/host_gpu.cc"
NEEDS_HEADERS = "set KL_TEST_ORT_INCLUDE to a folder with the headers of ONNX Runtime and nlohmann/json"


class Failed(Exception):
    """The program reported an error."""


@dataclass
class Outcome:
    results: list
    replay: str
    median_us: float | None


def package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def build(folder, *, stand_in=False):
    """The program. With `stand_in`, it runs a bundle that has no kernel on the CPU."""
    include = Path(os.environ["KL_TEST_ORT_INCLUDE"])
    (runtime,), (json_header,) = include.rglob("onnxruntime_cxx_api.h"), include.rglob("nlohmann/json.hpp")
    headers = [runtime.parent, json_header.parents[1], package_folder("triton") / "backends/nvidia/include"]
    for library in package_folder("onnxruntime").glob("capi/libonnxruntime*"):
        (folder / re.sub(r"(\.so\.1)\..*", r"\1", library.name)).symlink_to(library)
    flags = ["-std=c++17", "-Wall", "-Werror", f"-Wl,-rpath,{folder}", *(f"-isystem{path}" for path in headers)]
    driver = [STAND_IN, "-Wl,--wrap=OrtGetApiBase"] if stand_in else [f"-L{_driver_folder()}", "-l:libcuda.so.1"]
    program = folder / "run_model"
    subprocess.run(
        [*find_compiler(), *flags, SOURCE, *driver, folder / "libonnxruntime.so.1", "-ldl", "-o", program], check=True
    )
    return program


def _loaded_folders(names):
    return list(dict.fromkeys(re.findall(rf" (/.*)/lib(?:{names})\b", Path("/proc/self/maps").read_text())))


def _driver_folder():
    torch.cuda.init()
    return _loaded_folders("cuda")[0]


def run(program, bundle, inputs, *options, **variables):
    """It finds the CUDA libraries where this process has, so run the model here first."""
    folders = _loaded_folders("cuda|cudart|cublas|cudnn|cufft|curand|nvrtc")
    path = os.pathsep.join([*folders, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    environment = os.environ | {"LD_LIBRARY_PATH": path, "ORT_DISABLE_TELEMETRY": "1"} | variables
    with tempfile.TemporaryDirectory() as name:
        command = [program, bundle, Path(name, "out"), *map(str, options)]
        for at, tensor in enumerate(inputs):
            tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tofile(f"{name}/{at}")
            command.append(f"{name}/{at}:{'x'.join(map(str, tensor.shape))}")
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode == 1 and not Path(name, "out").exists():
            raise Failed(done.stderr)
        assert done.returncode == 0, f"status {done.returncode}\n{done.stderr}"
        results = [
            _read(Path(name, "out", f"{at}.bin"), getattr(torch, dtype), json.loads(shape))
            for at, (dtype, shape) in enumerate(re.findall(r"^result: (\w+) (.*)", done.stdout, re.MULTILINE))
        ]
    printed = dict(line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)
    return Outcome(results, printed["replay"], float(printed["median us"]) if "median us" in printed else None)


def _read(file, dtype, shape):
    data = bytearray(file.read_bytes())
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).reshape(shape)
