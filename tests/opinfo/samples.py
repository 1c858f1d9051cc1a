"""Chooses operators and samples from PyTorch's OpInfo database, and the values that each is called on.

Importing the database freezes `torch.backends` and loads a Hypothesis profile, so pytest's own process never does.
"""

import math
import re
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

# Random, uninitialised, sparse and complex results, matrix factorisations, and what no model calls.
_LEFT_OUT = re.compile(
    r"(_(?!_)|fft\.|masked\.|signal\.|sparse|to_sparse|jiterator|torch\.|rand|cholesky|lu|svd|pca_).*"
    r"|linalg\.(?!(vector_|matrix_)?norm$|cross|vecdot|multi_dot|diagonal).*"
    r"|special\.(?!entr|erfcx|log_ndtr|ndtr$|xlog1py).*"
    r"|.*(empty|dropout|fractional|rrelu|_backward|resize|complex|polygamma|multi_head|(?<!index)_copy).*"
    r"|bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|uniform|c(double|float|half)|polar"
    r"|grid_sampler_3d"  # Its samples are too large for the interpreter. Those of `grid_sample` reach it.
    r"|geqrf|ormqr|qr|pinverse|logdet|matrix_exp|triangular_solve|i?stft|hash_tensor"
)
_PLANTED = {
    "large": (100.0, -100.0, 3e4, -3e4, 0.0, 1e-5),
    "infinite": (math.inf, -math.inf, 0.0),
    "nan": (math.nan,),
}
_PLANTED_SHARE = 0.25
# What PyTorch leaves open: by operator and values, the tensors that keep their ordinary ones.
_SPARED = {
    "mode": {"nan": [0]},  # The result changes with the order of the elements.
    # Its kernels differ on a score of +inf, and on which weights of an infinite value are rounded to 0.
    "nn.functional.scaled_dot_product_attention": {"infinite": [0, 1, 2]},
}
VALUES = ("ordinary", *_PLANTED, "masked")
# Their indices repeat, and PyTorch leaves open which of several values is then kept.
_SPARED |= {f"nn.functional.max_unpool{rank}d": {values: [0] for values in VALUES} for rank in (1, 2, 3)}


def operators():
    return sorted((info for info in op_db if not _LEFT_OUT.fullmatch(info.name)), key=lambda info: info.full_name)


def _is_tensor(leaf):
    return isinstance(leaf, torch.Tensor)


@dataclass(eq=False)
class Sample:
    """One call of an operator. `leaves` are its flattened arguments."""

    info: object
    leaves: list
    structure: pytree.TreeSpec

    def __call__(self, *tensors):
        device, given = tensors[0].device, iter(tensors)
        leaves = [next(given) if _is_tensor(leaf) else device if _is_device(leaf) else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = filter(_is_tensor, pytree.tree_leaves(self.info.op(first, *args, **kwargs)))
        return list(results)

    def __str__(self):
        shown = [f"tensor{list(leaf.shape)}" if _is_tensor(leaf) else leaf for leaf in self.leaves]
        return str(pytree.tree_unflatten(shown, self.structure)).replace("'", "")

    @property
    def tensors(self):
        return list(filter(_is_tensor, self.leaves))

    def inputs(self, values):
        """New tensors. "masked" ones have a first row of -inf, and the others have special numbers here and there."""
        tensors = [one.detach().cpu().clone(memory_format=torch.contiguous_format) for one in self.tensors]
        spared = _SPARED.get(self.info.name, {}).get(values, ())
        floats = [one for at, one in enumerate(tensors) if one.is_floating_point() and one.numel() and at not in spared]
        if values == "masked" and floats:
            floats[0][(0,) * (floats[0].ndim - 1)] = -math.inf
        generator = torch.Generator().manual_seed(0)
        for tensor in floats if values in _PLANTED else ():
            numbers = torch.tensor(_PLANTED[values], dtype=tensor.dtype)
            places = torch.randperm(tensor.numel(), generator=generator)[: math.ceil(tensor.numel() * _PLANTED_SHARE)]
            tensor.view(-1)[places] = numbers[torch.randperm(len(places) * 6, generator=generator) % len(numbers)][::6]
        return tensors


def _is_device(leaf):
    return isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf == "cpu")


def samples_of(info, dtype, count):
    """Up to `count` samples. Each is the one that adds the most kinds of arguments to those before it."""
    if not info.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    calls = [(given.input, given.args, given.kwargs) for given in info.sample_inputs_func(info, "cpu", dtype, False)]
    samples = [Sample(info, *pytree.tree_flatten(call)) for call in calls if not call[2].get("dropout_p")]
    samples = [sample for sample in samples if sample.tensors and sample.tensors[0].layout == torch.strided]
    left = {sample: _traits(sample) for sample in reversed(samples)}
    chosen, seen = [], set()
    while left and len(chosen) < count:
        chosen.append(max(left, key=lambda sample: (sample.tensors[0].numel() > 1, len(left[sample] - seen))))
        seen |= left.pop(chosen[-1])
    return chosen


def _traits(sample):
    shown = ((leaf.ndim, leaf.dtype) if _is_tensor(leaf) else repr(leaf) for leaf in sample.leaves)
    return {str(sample.structure), *enumerate(shown)}
