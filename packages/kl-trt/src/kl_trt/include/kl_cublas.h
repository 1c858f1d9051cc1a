// 16-bit matrix products that add in float32, by cuBLASLt, which is opened at run time. `nox -s abi` checks it.
#pragma once

#include "kl_driver.h"

namespace kl::cublas {

constexpr int kFloat = 0, kHalf = 2, kComputeFloat = 68, kReduceInComputeType = 2;
constexpr int kTransposeA = 3, kTransposeB = 4, kBatchCount = 5, kBatchStride = 6;
constexpr int kMaxWorkspace = 1, kReductions = 3, kAlignmentA = 5, kAlignmentB = 6, kAlignmentC = 7, kAlignmentD = 8;

struct Choice {  // cublasLtMatmulHeuristicResult_t
  uint64_t algo[8];
  uint64_t rest[4];
};

#define KL_CUBLAS_CALLS(X)                                                                                       \
  X(cublasLtCreate, void**)                                                                                      \
  X(cublasLtMatmulDescCreate, void**, int, int)                                                                  \
  X(cublasLtMatmulDescSetAttribute, void*, int, const void*, size_t)                                             \
  X(cublasLtMatmulDescDestroy, void*)                                                                            \
  X(cublasLtMatrixLayoutCreate, void**, int, uint64_t, uint64_t, int64_t)                                        \
  X(cublasLtMatrixLayoutSetAttribute, void*, int, const void*, size_t)                                           \
  X(cublasLtMatrixLayoutDestroy, void*)                                                                          \
  X(cublasLtMatmulPreferenceCreate, void**)                                                                      \
  X(cublasLtMatmulPreferenceSetAttribute, void*, int, const void*, size_t)                                       \
  X(cublasLtMatmulPreferenceDestroy, void*)                                                                      \
  X(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, Choice*, int*)         \
  X(cublasLtMatmul, void*, void*, const void*, const void*, void*, const void*, void*, const void*, const void*, \
    void*, void*, void*, const void*, void*, size_t, void*)

struct Library {
#define KL_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  KL_CUBLAS_CALLS(KL_DECLARE)
#undef KL_DECLARE
  bool opened, busy;
  void* handles[kMaxDevices];  // Threads may share one, since each call brings its stream and workspace.

  // Opens the newest libcublasLt that fits the driver. The first pass looks only for a copy that the process has
  // loaded already, since TensorRT's stock plugins load one.
  bool open(Error& error) {
    if (acquire(opened)) return true;
    if (!driver.open(error)) return false;
    Lock lock(busy);
    for (int pass = 0; pass < 2 && !opened; ++pass)
      for (int major = driver.version / 1000; major >= 11 && !opened; --major)
        release(opened, find_calls(major, pass ? RTLD_NOW : RTLD_NOW | RTLD_NOLOAD));
    return opened || error.fail("there is no libcublasLt that fits the driver. Install cuBLAS");
  }

  bool handle_of(int device, void*& handle, Error& error) {
    if ((handle = acquire(handles[device]))) return true;
    Lock lock(busy);
    if (!(handle = handles[device]) && !check(cublasLtCreate(&handle), "cublasLtCreate", error)) return false;
    release(handles[device], handle);
    return true;
  }

  static bool check(int status, const char* call, Error& error) {
    return status == 0 || error.fail("%s failed with cuBLAS status %d", call, status);
  }

 private:
  bool find_calls(int major, int mode) {
    char file[32];
    snprintf(file, sizeof file, "libcublasLt.so.%d", major);
    void* found = dlopen(file, mode);
#define KL_FIND(name, ...) &&(name = reinterpret_cast<decltype(name)>(dlsym(found, #name)))
    return found KL_CUBLAS_CALLS(KL_FIND);
#undef KL_FIND
  }
};

inline Library library;

#define KL_CUBLAS(name, ...) Library::check(library.name(__VA_ARGS__), #name, error)

// A stack of matrices of one size. The rows of a matrix are `leading` elements apart, and the matrices `stride`.
struct Matrices {
  const void* data;
  Int rows, columns, leading, stride;
  bool transposed;
};

// One product, and the descriptors that cuBLAS needs for it. The library must be open.
// cuBLAS is column-major, so it sees each of our matrices transposed. It therefore gets the operands in the other
// order: (L R)^T = R^T L^T.
class Product {
 public:
  explicit Product(int type) : type_(type) {}

  bool run(int32_t count, const Matrices& left, const Matrices& right, const Matrices& out, void* workspace,
           uint64_t workspace_bytes, void* stream, Error& error) {
    DeviceScope scope;
    void* handle;
    if (!scope.enter(stream, uint64_t(out.data), error) || !library.handle_of(scope.device, handle, error))
      return false;
    if (!describe(a_, count, right, error) || !describe(b_, count, left, error) || !describe(c_, count, out, error))
      return false;
    int32_t flip_a = right.transposed, flip_b = left.transposed;
    if (!KL_CUBLAS(cublasLtMatmulDescCreate, &operation_, kComputeFloat, kFloat) ||
        !KL_CUBLAS(cublasLtMatmulDescSetAttribute, operation_, kTransposeA, &flip_a, sizeof flip_a) ||
        !KL_CUBLAS(cublasLtMatmulDescSetAttribute, operation_, kTransposeB, &flip_b, sizeof flip_b))
      return false;
    if (!KL_CUBLAS(cublasLtMatmulPreferenceCreate, &preference_) || !prefer(kMaxWorkspace, workspace_bytes, error) ||
        !prefer(kReductions, uint32_t(kReduceInComputeType), error) || !prefer(kAlignmentA, alignment(right), error) ||
        !prefer(kAlignmentB, alignment(left), error) || !prefer(kAlignmentC, alignment(out), error) ||
        !prefer(kAlignmentD, alignment(out), error))
      return false;
    Choice choice;
    int found = 0;
    if (!KL_CUBLAS(cublasLtMatmulAlgoGetHeuristic, handle, operation_, a_, b_, c_, c_, preference_, 1, &choice, &found))
      return false;
    if (!found) return error.fail("cuBLAS has no kernel for these sizes");
    float one = 1, zero = 0;
    return KL_CUBLAS(cublasLtMatmul, handle, operation_, &one, right.data, a_, left.data, b_, &zero, out.data, c_,
                     const_cast<void*>(out.data), c_, choice.algo, workspace, workspace_bytes, stream);
  }

  ~Product() {
    if (a_) library.cublasLtMatrixLayoutDestroy(a_);
    if (b_) library.cublasLtMatrixLayoutDestroy(b_);
    if (c_) library.cublasLtMatrixLayoutDestroy(c_);
    if (operation_) library.cublasLtMatmulDescDestroy(operation_);
    if (preference_) library.cublasLtMatmulPreferenceDestroy(preference_);
  }

 private:
  int type_;
  void *a_ = nullptr, *b_ = nullptr, *c_ = nullptr, *operation_ = nullptr, *preference_ = nullptr;

  static uint32_t alignment(const Matrices& matrices) {
    return uint32_t(1) << __builtin_ctzll(uint64_t(matrices.data) | 256);
  }

  bool describe(void*& layout, int32_t count, const Matrices& matrices, Error& error) const {
    int64_t stride = matrices.stride;
    if (!KL_CUBLAS(cublasLtMatrixLayoutCreate, &layout, type_, matrices.columns, matrices.rows, matrices.leading))
      return false;
    return count == 1 || (KL_CUBLAS(cublasLtMatrixLayoutSetAttribute, layout, kBatchCount, &count, sizeof count) &&
                          KL_CUBLAS(cublasLtMatrixLayoutSetAttribute, layout, kBatchStride, &stride, sizeof stride));
  }

  template <class T>
  bool prefer(int attribute, T value, Error& error) {
    return KL_CUBLAS(cublasLtMatmulPreferenceSetAttribute, preference_, attribute, &value, sizeof value);
  }
};

}  // namespace kl::cublas
