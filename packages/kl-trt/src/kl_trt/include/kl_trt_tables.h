// What TensorRT must know of an op beyond kl::Op. Generated code only fills in these tables.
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

// `types` has TensorRT's type for each buffer. `dims` has, for each output, kMaxRank positions in `terms`.
// `workspace` bounds the bytes that a launch needs at any sizes up to the given ones.
struct Layer {
  const Op* op;
  const int* types;
  const Term* terms;
  int term_count;
  const int (*dims)[kMaxRank];
  Scalar workspace;
};

}  // namespace kl::trt
