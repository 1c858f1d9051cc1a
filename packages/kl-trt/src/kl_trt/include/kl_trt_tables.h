// What TensorRT must know of a plugin beyond kl::Op. Generated code only fills in these tables.
#pragma once

#include "kl_tables.h"
#include "kl_trt_abi.h"

namespace kl::trt {

constexpr int kConstant = -1, kInputDim = -2, kMaxTerms = 1024;

// One step towards the outputs' dimensions: the constant `a`, axis `b` of input `a`, or one of
// TensorRT's operations on the earlier terms `a` and `b`.
struct Term {
  int op;
  Int a;
  int b;
};

// How an operand of a product lies in memory. `leading` and `stride` count elements.
struct Operand {
  Int transposed, leading, stride;
};

// The sizes of a stack of `count` matrix products.
struct Product {
  Int is_bfloat, count, rows, columns, depth;
  Operand left, right;
};

// One type of plugin. It launches `kernel`, or computes `product`, or with neither copies its first input.
//
// - `ports`: its buffers are the tensors as TensorRT holds them, first the inputs and then the outputs. They have the
//   same bytes as the kernel's buffers, often as int32 words. Further inputs may follow the kernel's.
// - `types`: TensorRT's type for each port.
// - `homes`: for each output, the position of the input that it is written over, or -1. If it has such a home, its
//   own tensor holds nothing.
// - `dims`: for each output, kMaxRank positions in `terms`, which are its dimensions.
// - `workspace`: a bound on the bytes that a run needs at any sizes up to the given ones.
struct Layer {
  const Op *ports, *kernel;
  Product (*product)(Math& m, const Int* s);
  const int *types, *homes;
  const Term* terms;
  int term_count;
  const int (*dims)[kMaxRank];
  Scalar workspace;
};

}  // namespace kl::trt
