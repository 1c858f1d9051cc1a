"""Acts as a serving host: serve.py BUNDLE EXAMPLE.npz [--lean]

With --lean, the compile-time packages must be absent. Otherwise, importing them is made to fail.
"""

import importlib.util
import sys

COMPILE_TIME = {"torch", "triton", "onnx", "onnx_ir", "onnxscript", "kl_trace", "kernel_lens"}


class Blocker:
    def find_spec(self, name, path=None, target=None):
        if name in COMPILE_TIME:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def main(bundle, example):
    import numpy as np

    import kl_core
    import kl_ort

    data = np.load(example)

    def check(kind, result):
        np.testing.assert_allclose(result, data["expected"], rtol=1e-5, atol=1e-5, err_msg=kind)
        print("ran", kind)

    with kl_ort.load(bundle) as model:
        print("opened", model.name)
        if kl_core.find_gpu() is None:
            try:
                model.run((data["x"],))
            except kl_core.BackendError as error:
                print("refused:", error)
                return
            sys.exit("It ran with no GPU.")
        check("numpy", model.run((data["x"],)))
        if importlib.util.find_spec("cupy"):
            import cupy

            x = cupy.asarray(data["x"])
            check("cupy", model.run((x,)).get())
            check("dlpack", cupy.from_dlpack(model.run((OnlyDLPack(x),))).get())


if __name__ == "__main__":
    if "--lean" in sys.argv:
        assert not list(filter(importlib.util.find_spec, COMPILE_TIME))
    else:
        sys.meta_path.insert(0, Blocker())
    main(*sys.argv[1:3])
