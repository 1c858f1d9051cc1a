// What the plugin ABIs of TensorRT 8.6 to 11 have in common. `nox -s abi` checks it.
// Only the order of members and virtual functions matters. `Extent` is 32 bits before TensorRT 10.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

namespace kl::trt {

constexpr int kFloat = 0, kHalf = 1, kInt8 = 2, kInt32 = 3, kFp8 = 6, kBFloat = 7, kInt64 = 8;
constexpr int kLinear = 0, kCharField = 6;
constexpr int kSum = 0, kProd = 1, kMax = 2, kMin = 3, kSub = 4, kEqual = 5, kLess = 6, kFloorDiv = 7, kCeilDiv = 8;

// TensorRT deletes our objects through their virtual destructors, and we link no C++ library.
struct Allocated {
  static void* operator new(size_t size) noexcept { return malloc(size); }
  static void operator delete(void* memory) { free(memory); }
};

template <class Extent>
struct Dims {
  int32_t nbDims;
  Extent d[8];
};

template <class Extent>
struct PluginTensorDesc {
  Dims<Extent> dims;
  int32_t type;
  int32_t format;
  float scale;
};

struct PluginField {
  const char* name;
  const void* data;
  int32_t type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

struct DimsExprs {
  int32_t nbDims;
  const void* d[8];
};

template <class Extent>
struct VExprBuilder : Allocated {
  virtual ~VExprBuilder() = default;
  virtual const void* constant(Extent value) = 0;
  virtual const void* operation(int32_t op, const void* first, const void* second) = 0;
};

template <class Extent>
struct IExprBuilder : Allocated {
  virtual ~IExprBuilder() = default;
  VExprBuilder<Extent>* mImpl;
};

}  // namespace kl::trt
