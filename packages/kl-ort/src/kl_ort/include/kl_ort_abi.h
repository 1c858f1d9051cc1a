// The part of ONNX Runtime's C ABI, version 18, that the plugin uses. `nox -s abi` checks it.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace kl::ort {

constexpr uint32_t kApiVersion = 18, kAllocatorVersion = 17;  // An allocator of version 17 has only three functions.
constexpr int kFail = 1, kInvalidArgument = 2, kUint8 = 2, kLogErrors = 3;
constexpr int kCublasHandle = 10002;

using Status = void*;
struct Allocator;

// OrtApi is a table of functions that only ever grows. Each entry here is a name, its slot and its type.
#define KL_ORT_CALLS(X)                                                                 \
  X(CreateStatus, 0, Status, int, const char*)                                          \
  X(CreateEnv, 3, Status, int, const char*, void**)                                     \
  X(CreateCustomOpDomain, 26, Status, const char*, void**)                              \
  X(CustomOpDomain_Add, 27, Status, void*, const void*)                                 \
  X(AddCustomOpDomain, 28, Status, void*, void*)                                        \
  X(GetTensorMutableData, 51, Status, void*, void**)                                    \
  X(GetDimensionsCount, 61, Status, void*, size_t*)                                     \
  X(GetDimensions, 62, Status, void*, int64_t*, size_t)                                 \
  X(GetTensorTypeAndShape, 65, Status, void*, void**)                                   \
  X(CreateMemoryInfo, 68, Status, const char*, int, int, int, void**)                   \
  X(GetAllocatorWithDefaultOptions, 78, Status, Allocator**)                            \
  X(KernelContext_GetInput, 90, Status, void*, size_t, void**)                          \
  X(KernelContext_GetOutput, 91, Status, void*, size_t, const int64_t*, size_t, void**) \
  X(ReleaseEnv, 92, void, void*)                                                        \
  X(ReleaseStatus, 93, void, Status)                                                    \
  X(ReleaseTensorTypeAndShapeInfo, 99, void, void*)                                     \
  X(RegisterAllocator, 176, Status, void*, Allocator*)                                  \
  X(UnregisterAllocator, 177, Status, void*, const void*)                               \
  X(KernelContext_GetGPUComputeStream, 193, Status, void*, void**)                      \
  X(KernelInfo_GetNodeName, 244, Status, const void*, char*, size_t*)                   \
  X(KernelContext_GetResource, 265, Status, void*, int, int, void**)

struct Api {
#define KL_DECLARE(name, slot, Result, ...)                                           \
  template <class... Arguments>                                                       \
  Result name(Arguments... arguments) const {                                         \
    return reinterpret_cast<Result (*const*)(__VA_ARGS__)>(this)[slot](arguments...); \
  }
  KL_ORT_CALLS(KL_DECLARE)
#undef KL_DECLARE
};

struct ApiBase {  // OrtApiBase
  const Api* (*GetApi)(uint32_t);
  const char* (*GetVersionString)();
};

struct Allocator {  // OrtAllocator
  uint32_t version;
  void* (*Alloc)(Allocator*, size_t);
  void (*Free)(Allocator*, void*);
  const void* (*Info)(const Allocator*);
  void* Reserve;
};

struct CustomOp {  // OrtCustomOp
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status (*CreateKernelV2)(const CustomOp*, const Api*, const void*, void**);
  Status (*KernelComputeV2)(void*, void*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

}  // namespace kl::ort
