"""Times the C++ host beside `run`, on one bundle and the same inputs. KL_TEST_ORT_INCLUDE has the headers.

cpp_host.py BUNDLE INPUTS.pt     an export, and a tuple of tensors that torch.save wrote
cpp_host.py --model NAME         one of the real-size models, which it compiles
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
import worker
from torch.utils._pytree import tree_leaves

import cpp_example
import kernel_lens as kl
from corpus.models import MODELS

CALLS = 200


def difference(found, wanted):
    found, wanted = found.to(wanted.device).double(), wanted.double()
    return ((found - wanted).norm() / wanted.norm().clamp(min=1e-30)).item()


def compare(program, bundle, inputs):
    """The µs of a synced call, and how far the program's first results are from those of `run`.

    `inputs` are the positional tensors of a call. `program` is what `cpp_example.build` gives.
    """
    with kl.load(Path(bundle)) as model:
        own = tuple(tensor.to("cuda", copy=True) for tensor in inputs)
        wanted = [leaf for leaf in tree_leaves(model.run(own, "onnx")) if isinstance(leaf, torch.Tensor)]
        wanted = [tensor.clone() for tensor in wanted]
        for _ in range(3):  # They capture.
            model.run(own, "onnx")
        (run_us,) = worker.medians_us([lambda: model.run(own, "onnx")], CALLS)
    with worker.one_core():
        outcome = cpp_example.run(program, bundle, inputs, "--time", CALLS)
    return {
        "run_us": run_us,
        "cpp_us": outcome.median_us,
        "ratio": outcome.median_us / run_us,
        "replay": outcome.replay,
        "difference": max((difference(*pair) for pair in zip(outcome.results, wanted, strict=True)), default=0),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", type=Path)
    parser.add_argument("inputs", nargs="?", type=Path)
    parser.add_argument("--model", choices=MODELS)
    arguments = parser.parse_args()
    if bool(arguments.model) == bool(arguments.inputs):
        parser.error("give a bundle and its inputs, or --model")
    if not os.environ.get("KL_TEST_ORT_INCLUDE"):
        parser.error(cpp_example.NEEDS_HEADERS)
    if arguments.model:
        module, inputs = MODELS[arguments.model]()
        bundle = kl.compile(module, inputs, name=arguments.model, backends=["onnx"]).path
    else:
        bundle, inputs = arguments.bundle, torch.load(arguments.inputs)
    with tempfile.TemporaryDirectory() as folder:
        found = compare(cpp_example.build(Path(folder)), bundle, inputs)
    print(json.dumps({"model": arguments.model or str(bundle), **found}))


if __name__ == "__main__":
    main()
