"""Gathers, scatters, counting and losses."""

import torch
import torch.nn.functional as F

from sweep_cases.tensors import below, bf16, distinct, f16, f32, steps


def add_rows(x, rows, values):
    return x.index_add(0, rows, values)


def scatter_reduce(how):
    return lambda x, index, values: x.scatter_reduce(1, index, values, how)


def bags(mode):
    return lambda ids, table, offsets=None: F.embedding_bag(ids, table, offsets, mode=mode)


def put_rows(x, rows, values):
    return x.index_put((rows,), values)


def repeat_rows(x, counts):
    return x.repeat_interleave(counts, 0, output_size=4 * len(x))


CASES = {
    "scatter_add_rows": lambda: (add_rows, f32(50000, 128), below(50000, 500000), f32(500000, 128)),
    "scatter_add_few_targets": lambda: (add_rows, f32(16, 64), below(16, 200000), f32(200000, 64)),
    "scatter_overlapping": lambda: (lambda x, at: x.scatter(1, at, 1.0), f32(64, 32000), below(32000, 64, 16384)),
    "scatter_prod": lambda: (scatter_reduce("prod"), f32(64, 4096), below(4096, 64, 8192), f32(64, 8192)),
    "scatter_max": lambda: (scatter_reduce("amax"), f32(64, 4096), below(4096, 64, 65536), f32(64, 65536)),
    "scatter_mean": lambda: (scatter_reduce("mean"), f32(64, 4096), below(4096, 64, 65536), f32(64, 65536)),
    "scatter_add_half": lambda: (add_rows, f16(8192, 2048), below(8192, 16384), f16(16384, 2048)),
    "scatter_rows": lambda: (put_rows, bf16(16384, 2048), distinct(16384, 4096), bf16(4096, 2048)),
    "scatter_masked": lambda: (torch.masked_scatter, f16(2048, 2048), below(2, 2048, 1) > 0, f16(2048, 2048)),
    "gather_embedding": lambda: (F.embedding, below(32000, 8, 2048), bf16(32000, 2048)),
    "gather_elements": lambda: (lambda x, at: x.gather(1, at), f32(1024, 8192), below(8192, 1024, 4096)),
    "gather_columns": lambda: (lambda x, at: x.index_select(1, at), f16(4096, 4096), below(4096, 2048)),
    "gather_points": lambda: (lambda x, i, j: x[i, j], f32(1024, 1024, 3), below(1024, 1 << 21), below(1024, 1 << 21)),
    "gather_repeats": lambda: (repeat_rows, f16(8192, 512), steps(8192, 0, 4)),
    "bag_sum": lambda: (bags("sum"), below(200000, 4096, 64), f32(200000, 128)),
    "bag_offsets": lambda: (bags("mean"), below(200000, 200000), f32(200000, 64), steps(4000, 50)),
    "count_histogram": lambda: (lambda x: x.histc(256, -4, 4), f32(1 << 22)),
    "count_isin": lambda: (torch.isin, below(50000, 1 << 20), below(50000, 64)),
    "count_one_hot": lambda: (lambda ids: F.one_hot(ids, 1000), below(1000, 16384)),
    "loss_cross_entropy": lambda: (F.cross_entropy, f32(2048, 32000), below(32000, 2048)),
    "loss_pixels": lambda: (F.cross_entropy, f32(8, 21, 256, 256), below(21, 8, 256, 256)),
    "loss_squares": lambda: (F.mse_loss, f32(16, 3, 512, 512), f32(16, 3, 512, 512)),
}
