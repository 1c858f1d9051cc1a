"""Builds the C++ host against the library in the installed ONNX Runtime wheel, and calls it with torch tensors."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from kl_codegen import find_compiler
from kl_ort._library import write_cpp_host

STAND_IN = Path(__file__).parent / "production/host_gpu.cc"
CAN_BUILD = os.environ.get("KL_TEST_ORT_INCLUDE") and shutil.which("cmake")
NEEDS_HEADERS = (
    "set KL_TEST_ORT_INCLUDE to a folder with the headers of ONNX Runtime and nlohmann/json, and install cmake"
)


class Failed(Exception):
    """The program reported an error."""


@dataclass
class Outcome:
    results: list
    replay: str
    median_us: float | None
    printed: dict  # Each line `key: value` of the output, as lists by key.


def package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def build(folder, project=None, *, stand_in=False):
    """Build a CMake project that has a `run_model`, and return that program. By default it is the host's own project.

    With `stand_in`, the program runs a bundle that has no kernel on the CPU.
    """
    include = Path(os.environ["KL_TEST_ORT_INCLUDE"])
    cuda_include = package_folder("triton") / "backends/nvidia/include"
    (folder / "lib").mkdir()
    for library in package_folder("onnxruntime").glob("capi/libonnxruntime*"):
        (folder / "lib" / re.sub(r"(\.so\.1)\..*", r"\1", library.name)).symlink_to(library)
    (runtime,), (json_header,) = include.rglob("onnxruntime_cxx_api.h"), include.rglob("nlohmann/json.hpp")
    settings = {
        "CMAKE_PREFIX_PATH": folder,
        "CMAKE_INCLUDE_PATH": f"{runtime.parent};{json_header.parents[1]};{cuda_include}",
        "CMAKE_CXX_FLAGS": "-Wall -Werror",
    }
    if stand_in:
        flags = ["-std=c++17", "-fPIC", f"-I{runtime.parent}", f"-I{cuda_include}"]
        subprocess.run([*find_compiler(), *flags, "-c", STAND_IN, "-o", folder / "host_gpu.o"], check=True)
        settings |= {"CUDA_DRIVER_LIBRARY": folder / "host_gpu.o", "CMAKE_EXE_LINKER_FLAGS": "-Wl,--wrap=OrtGetApiBase"}
    else:
        settings["CMAKE_LIBRARY_PATH"] = _driver_folder()
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    generator = [] if shutil.which("make") else ["-GNinja"]
    configure = ["-S", project or write_cpp_host(folder), "-B", folder / "build", *generator, *definitions]
    for arguments in (configure, ["--build", folder / "build"]):
        done = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return folder / "build/run_model"


def _loaded_folders(names):
    return list(dict.fromkeys(re.findall(rf" (/.*)/lib(?:{names})\b", Path("/proc/self/maps").read_text())))


def _driver_folder():
    torch.cuda.init()
    return _loaded_folders("cuda")[0]


def run(program, bundle, inputs, *options, **variables):
    """It finds the CUDA libraries where this process has, so run the model here first.

    A string among the `inputs` is a method's name, and starts a call of it.
    """
    folders = _loaded_folders("cuda|cudart|cublas|cudnn|cufft|curand|nvrtc")
    path = os.pathsep.join([*folders, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    environment = os.environ | {"LD_LIBRARY_PATH": path, "ORT_DISABLE_TELEMETRY": "1"} | variables
    with tempfile.TemporaryDirectory() as name:
        command = [program, bundle, Path(name, "out"), *map(str, options)]
        for at, tensor in enumerate(inputs):
            if isinstance(tensor, str):
                command += ["--method", tensor]
                continue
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
    printed = {}
    for key, value in re.findall(r"^([a-z ]+): (.*)", done.stdout, re.MULTILINE):
        printed.setdefault(key, []).append(value)
    median = float(printed["median us"][0]) if "median us" in printed else None
    return Outcome(results, printed["replay"][-1], median, printed)


def _read(file, dtype, shape):
    data = bytearray(file.read_bytes())
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).reshape(shape)
