"""Checks operators, and prints a line of tab-separated fields for each sample."""

import argparse
import faulthandler
import logging
import os
import warnings

import torch

from opinfo.batches import check
from opinfo.samples import operators, samples_of


def main():
    parser = argparse.ArgumentParser("python -m opinfo", description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo's names of the operators; by default all")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    parser.add_argument("--plain", type=int, default=4, help="samples of an operator in plain graphs")
    parser.add_argument("--generated", type=int, default=2, help="samples of an operator in generated kernels")
    parser.add_argument("--seconds", type=float, help="when to give up, and print where it stands")
    options = parser.parse_args()
    faulthandler.enable()
    if options.seconds:
        faulthandler.dump_traceback_later(options.seconds, exit=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ["KERNEL_LENS_TUNE"] = "0"
    torch.set_num_threads(1)
    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.cudnn.allow_tf32 = False
    index, count = options.shard
    named = [info for info in operators() if not options.names or {info.name, info.full_name} & set(options.names)]
    for dtype in options.dtypes:
        most = max(options.plain, options.generated)
        chosen = [samples_of(info, getattr(torch, dtype), most) for info in named[index::count]]
        plain = [sample for samples in chosen for sample in samples[: options.plain]]
        generated = [sample for samples in chosen for sample in samples[: options.generated]]
        for found in check(plain, generated, options.backend):
            print(found.kind, found.sample.info.full_name, dtype, found.path, found.detail, found.sample, sep="\t")


if __name__ == "__main__":
    main()
