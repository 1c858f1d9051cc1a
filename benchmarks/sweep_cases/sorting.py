"""Sorts, selections and searches. Indices are results only where PyTorch says how ties fall."""

import torch

from sweep_cases.tensors import Varying, below, bf16, f16, f32


def largest(count, axis=-1):
    return lambda x: x.topk(count, axis).values


def stable_sort(x):
    return tuple(x.sort(stable=True))


CASES = {
    "topk_long_rows": lambda: (largest(100), f32(16, 1000000)),
    "sort_rows": lambda: (lambda x: x.sort().values, f32(4, 25200)),
    "topk_vocabulary": lambda: (largest(50), bf16(64, 128256)),
    "topk_experts": lambda: (largest(8), f32(16384, 256)),
    "topk_many": lambda: (largest(2048), f32(32, 32768)),
    "topk_columns": lambda: (largest(16, 0), f16(4096, 2048)),
    "topk_dynamic": lambda: (largest(20), Varying(f32(8192, 1024), 0)),
    "sort_vocabulary": lambda: (lambda x: x.sort(descending=True).values, bf16(8, 128256)),
    "sort_one_row": lambda: (stable_sort, f32(1 << 20)),
    "sort_short_rows": lambda: (stable_sort, f16(65536, 32)),
    "sort_1024": lambda: (stable_sort, f32(4096, 1024)),
    "sort_integers": lambda: (stable_sort, below(64, 65536)),
    "select_median": lambda: (lambda x: x.median(1).values, f32(256, 8192)),
    "select_median_short": lambda: (lambda x: x.median(1).values, f32(1 << 18, 9)),
    "select_kth": lambda: (lambda x: x.kthvalue(1000).values, f32(8, 100000)),
    "search_sorted": lambda: (torch.searchsorted, f32(65536).sort().values, f32(1 << 22)),
}
