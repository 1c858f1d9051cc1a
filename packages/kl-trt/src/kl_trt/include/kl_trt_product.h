// Multiplies two 16-bit matrices, or two equally long stacks of them, in cuBLAS.
// TensorRT 8.6 has no bfloat16. It may add a float16 product in float16, and cannot be told otherwise.
#pragma once

#include "kl_cublas.h"
#include "kl_trt_tables.h"

namespace kl::trt {

constexpr int kCudaBFloat = 14;  // CUDA_R_16BF
constexpr Int kProductWorkspace = 32 << 20;

inline bool has_cublas(Error& error) {
  const char* chosen = getenv("KERNEL_LENS_TRT_CUBLAS");
  if (chosen && strcmp(chosen, "0") == 0) return error.fail("it needs cuBLAS, and KERNEL_LENS_TRT_CUBLAS is 0");
  return cublas::library.open(error);
}

inline cublas::Matrices matrices(const void* data, Int rows, Int columns, const Operand& operand) {
  bool transposed = operand.transposed;
  return {data, transposed ? columns : rows, transposed ? rows : columns, operand.leading, operand.stride, transposed};
}

inline bool multiply(const Product& p, const void* const* inputs, void* output, void* workspace, void* stream,
                     Error& error) {
  if (!p.count || !p.rows || !p.columns) return true;
  cublas::Matrices left = matrices(inputs[0], p.rows, p.depth, p.left);
  cublas::Matrices right = matrices(inputs[1], p.depth, p.columns, p.right);
  cublas::Matrices result = matrices(output, p.rows, p.columns, {false, p.columns, p.rows * p.columns});
  return has_cublas(error) &&
         cublas::Product(p.is_bfloat ? kCudaBFloat : cublas::kHalf)
             .run(int32_t(p.count), left, right, result, workspace, kProductWorkspace, stream, error);
}

}  // namespace kl::trt

// Whether engines with products can run in this process.
KL_EXPORT int kl_trt_has_cublas() {
  kl::Error error;
  return kl::trt::has_cublas(error);
}
