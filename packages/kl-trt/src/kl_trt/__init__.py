"""Runs kernel-lens bundles on TensorRT."""

from kl_trt._backend import TrtBackend, load
from kl_trt._executor import EngineExecutor
from kl_trt._library import INCLUDE_DIR
from kl_trt._runtime import check_runtime

__all__ = ["INCLUDE_DIR", "EngineExecutor", "TrtBackend", "check_runtime", "load"]
