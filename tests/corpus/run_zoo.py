"""Compiles and checks the models of zoo.py: `python -m corpus.run_zoo NAME...` in tests/, or `--list`.

NAME runs with dynamic shapes, and with fixed ones if that fails; NAME:static, NAME:dynamic and NAME:both choose.
Weights are random, so nothing is downloaded. With a GPU each model is compared with eager at its example and at
a second shape. Without one it is only compiled, or with --reference run in Triton's interpreter.
Liger's patches are global: do not name two cases of one architecture in one process.
"""

import os
import re
import sys
import time

import torch

import kernel_lens as kl
from corpus.measures import difference, eager, micros
from corpus.zoo import GPU, REFERENCE, ZOO


def attempt(name, mode):
    """Prints one RESULT line, and says whether the case worked."""
    label, start, stage = f"{name}:{mode}", time.time(), "build"
    try:
        torch.manual_seed(0)
        case = ZOO[name]()
        example = case.make(*case.sizes[0])
        if GPU and not case.check:
            stage = "eager"
            eager(case.model, example)
        options = dict(backends=["reference" if REFERENCE else "onnx"], **({} if GPU else {"arch": "sm_90"}))
        if mode == "dynamic":
            options["dynamic_shapes"] = case.dynamic
        before, start, stage = time.time() - start, time.time(), "compile"
        compiled = kl.compile(case.model, example, name=f"{name}_{mode}", replacements=case.replacements, **options)
        kernels = compiled.kernels
        detail = f"compile {time.time() - start:.0f} s (before it {before:.0f} s), {len(kernels)} launches"
        detail += f" of {sorted({k.name[:24] for k in kernels})}"
        stage = f"run, after {detail}"
        if REFERENCE:
            result = compiled.verify(case.model, example, across_range=False, check=False)
            if mode == "dynamic" and result.ok:
                result = compiled.verify(case.model, case.make(*case.sizes[1]), across_range=False, check=False)
            status, detail = "right" if result.ok else "WRONG", f"{detail}; {' '.join(str(result).split())[:300]}"
        elif not GPU:
            status = "compiled"
        elif case.check and mode == "dynamic":
            ok, more = case.check(compiled, case.model)
            status, detail = "right" if ok else "WRONG", f"{more}; {detail}"
        else:
            errors = []
            for sizes in case.sizes[: 2 if mode == "dynamic" else 1]:
                inputs = case.make(*sizes)
                errors.append(difference(compiled(*inputs), eager(case.model, inputs)))
            with torch.no_grad():
                times = f"{micros(lambda: compiled(*inputs))} us, eager {micros(lambda: case.model(*inputs))} us"
            status = "right" if max(errors) < 0.04 else "WRONG"
            detail = f"errors {[f'{e:.1e}' for e in errors]}, at {sizes} {times}; {detail}"
        compiled.close()
    except Exception as error:
        status = "refused" if isinstance(error, (kl.TraceError, kl.InputError)) else "FAIL"
        text = re.sub(r"/\S*/(site|dist)-packages/", "", " ".join(str(error).split()))
        detail = f"in {stage}, {time.time() - start:.0f} s, {type(error).__name__}: {text[: 500 if GPU else 900]}"
    print(f"RESULT {label}: {status} {detail}", flush=True)
    return status in ("right", "compiled")


def run(argument):
    name, _, mode = argument.partition(":")
    if mode in ("static", "dynamic"):
        attempt(name, mode)
    elif not attempt(name, "dynamic") or mode == "both":
        attempt(name, "static")


if __name__ == "__main__":
    if "--list" in sys.argv:
        print(*ZOO, sep="\n")
    if not GPU:  # Import once, then fork for each name, so that Liger's patches do not meet.
        import liger_kernel.transformers.monkey_patch  # noqa: F401
    for argument in (a for a in sys.argv[1:] if not a.startswith("--")):
        if GPU:
            run(argument)
        elif child := os.fork():
            os.waitpid(child, 0)
        else:
            run(argument)
            os._exit(0)
