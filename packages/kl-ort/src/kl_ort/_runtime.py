"""Finds ONNX Runtime, its CUDA provider and the CUDA libraries that it needs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from kl_core import BackendError, Finding, check_driver, find_gpu

_INSTALL = "Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'`."
_OLDEST = (1, 21)
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


def import_runtime() -> Any:
    """The module `onnxruntime`."""
    try:
        with _telemetry_off():
            return importlib.import_module("onnxruntime")
    except (ImportError, OSError) as error:
        raise BackendError(f"ONNX Runtime cannot be imported: {error}.", _INSTALL) from None


@contextlib.contextmanager
def _telemetry_off() -> Iterator[None]:
    """Switch off ONNX Runtime's telemetry, which writes in the home folder and piles up events in memory.

    Only the first import reads the switch.
    """
    unset = "onnxruntime" not in sys.modules and _NO_TELEMETRY not in os.environ
    if unset:
        os.environ[_NO_TELEMETRY] = "1"
    try:
        yield
    finally:
        if unset:
            os.environ.pop(_NO_TELEMETRY, None)


def runtime_version() -> tuple[int, ...]:
    """The major and the minor version of ONNX Runtime."""
    return tuple(map(int, re.findall(r"\d+", import_runtime().__version__)[:2]))


def check_runtime() -> Finding:
    """Whether this host has an ONNX Runtime that is new enough."""
    try:
        runtime = import_runtime()
    except BackendError as error:
        return Finding("ONNX Runtime", False, error.cause, "run", error.remedy)
    recent = runtime_version() >= _OLDEST
    detail = f"{runtime.__version__} at {runtime.__path__[0]}"
    if not recent:
        detail += ", older than 1.21"
    return Finding("ONNX Runtime", recent, detail, "run", _INSTALL)


def check_cuda() -> list[Finding]:
    """The findings on all that running on a GPU needs. Each is looked for only if those before it are there."""
    findings = [check_runtime(), check_driver()]
    if not findings[0].ok:
        return findings
    providers = import_runtime().get_available_providers()
    present = "CUDAExecutionProvider" in providers
    detail = "available" if present else f"missing; this onnxruntime has only {', '.join(providers)}"
    findings.append(Finding("ONNX Runtime's CUDA provider", present, detail, "run", _INSTALL))
    gpu = find_gpu()
    major = _cuda_major()
    if not present or gpu is None or major is None:
        return findings
    detail = f"onnxruntime-gpu is built for CUDA {major}, and the driver supports {gpu.driver // 1000}"
    older = "Upgrade the NVIDIA driver, or run `pip install 'onnxruntime-gpu[cuda,cudnn]<1.27'` for CUDA 12."
    findings.append(Finding("CUDA major version", major <= gpu.driver // 1000, detail, "run", older))
    missing = _missing_libraries(major)
    detail = f"cannot load {', '.join(missing)}" if missing else f"CUDA {major} runtime and cuBLAS"
    return [*findings, Finding("CUDA libraries", not missing, detail, "run", _INSTALL)]


def forget_last_error() -> None:
    """Clear the CUDA runtime's last failure, for which it would blame the thread's next launch."""
    if (cudart := loaded_library("cudart")) is not None:
        cudart.cudaGetLastError()


def loaded_library(name: str) -> ctypes.CDLL | None:
    """The copy of a CUDA library that ONNX Runtime uses."""
    try:
        return ctypes.CDLL(f"lib{name}.so.{_cuda_major()}", os.RTLD_NOLOAD)
    except OSError:
        return None


def _cuda_major() -> int | None:
    try:
        return int(importlib.import_module("onnxruntime.capi.build_and_package_info").cuda_version.split(".")[0])
    except (ImportError, AttributeError, ValueError):
        return None


def _loads(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


@functools.cache
def _missing_libraries(major: int) -> list[str]:
    """The CUDA libraries that cannot be loaded. Those from pip are on no search path, so ONNX Runtime preloads them."""
    needed = [f"lib{name}.so.{major}" for name in ("cudart", "cublasLt", "cublas")]
    runtime = import_runtime()
    if not all(map(_loads, [*needed, "libcudnn.so.9"])):
        with contextlib.redirect_stdout(io.StringIO()):
            runtime.preload_dlls()
    return [name for name in needed if not _loads(name)]
