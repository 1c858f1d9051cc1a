"""INDEX COUNT DTYPE SAMPLES: compiles a shard of PyTorch's operator samples for TensorRT 10 and 11, as plain graphs.

It prints a line of JSON for each: its bundle, or why `compile` refused it.
"""

import json
import logging
import sys
import warnings

import torch

import kernel_lens as kl
from opinfo.batches import Batch
from opinfo.compare import eager
from opinfo.samples import operators, samples_of


def main(index, count, dtype, most):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for info in operators()[int(index) :: int(count)]:
        for number, sample in enumerate(samples_of(info, getattr(torch, dtype), int(most))):
            name, inputs = f"{info.full_name} {dtype} {number}", tuple(sample.inputs("ordinary"))
            if not eager(sample, sample.inputs("ordinary")):
                continue
            try:
                compiled = kl.compile(Batch([sample]), inputs, name, "tensorrt", plugin_api="v3", optimize=False)
                print(json.dumps({"name": name, "path": str(compiled.path)}), flush=True)
            except (kl.TraceError, kl.BuildError) as error:
                print(json.dumps({"name": name, "refused": f"{type(error).__name__}: {error.cause}"}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
