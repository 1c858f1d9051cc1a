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

// The sizes of a stack of matrix products, and how its operands lie in memory, in elements.
struct Operand {
  Int transposed, leading, stride;
};

struct Product {
  Int is_bfloat, count, rows, columns, depth;
  Operand left, right;
};

// One type of plugin. It launches `kernel`, or computes `product`, or with neither copies its first input.
//
// The buffers of `ports` are the tensors as TensorRT holds them: the inputs, and then the outputs. They have the
// bytes of the kernel's own, often as words, and further inputs may follow the kernel's. `types` has TensorRT's type
// for each. An output with a position in `homes` is written over that input, and its own tensor holds nothing.
// `dims` has, for each output, kMaxRank positions in `terms`.
// `workspace` bounds the bytes that a run needs at any sizes up to the given ones.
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
