// One GPU with a stream, and tensors on it.
#pragma once

#include <cuda.h>
#include <onnxruntime_cxx_api.h>

#include <memory>

#include "graphs.h"

namespace kernel_lens {

inline void check(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  if (status == CUDA_ERROR_STUB_LIBRARY)
    throw std::runtime_error("libcuda.so is the toolkit's stub. Run where the NVIDIA driver is installed");
  const char* name = nullptr;
  cuGetErrorName(status, &name);
  throw std::runtime_error("the CUDA driver failed with " + (name ? name : "error " + std::to_string(status)));
}

struct ElementType {
  int onnx;
  size_t size;  // In bytes.
};

// The type that PyTorch calls `name`.
inline ElementType element_type(const std::string& name) {
  static const std::map<std::string, ElementType> types = {
      {"bool", {9, 1}},      {"int8", {3, 1}},           {"int16", {5, 2}},        {"int32", {6, 4}},
      {"int64", {7, 8}},     {"uint8", {2, 1}},          {"uint16", {4, 2}},       {"uint32", {12, 4}},
      {"uint64", {13, 8}},   {"float16", {10, 2}},       {"float32", {1, 4}},      {"float64", {11, 8}},
      {"bfloat16", {16, 2}}, {"float8_e4m3fn", {17, 1}}, {"float8_e5m2", {19, 1}},
  };
  return types.at(name);
}

// Row-major values on the host.
struct HostTensor {
  Shape shape;
  std::vector<char> bytes;
};

// Row-major values on the GPU. Copies of it share the memory, whose address never changes.
struct Tensor {
  std::string name, dtype;
  Shape shape;
  size_t size;  // In bytes.
  std::shared_ptr<void> memory;

  // It has no memory yet.
  Tensor(std::string name, std::string dtype, Shape shape)
      : name(name), dtype(dtype), shape(shape), size(element_type(dtype).size) {
    for (int64_t extent : shape)
      if (extent < 0 || __builtin_mul_overflow(size, extent, &size))
        throw std::runtime_error("the shape of " + name + " is not valid");
  }

  // A tensor of a graph's signature, at these sizes.
  Tensor(const Json& info, const Sizes& sizes) : Tensor(info.at("name"), info.at("dtype"), shape_at(info, sizes)) {}

  CUdeviceptr address() const { return CUdeviceptr(memory.get()); }
};

// A GPU's primary context, and the stream on which all of a bundle's work runs. Each method waits for its own work.
class Gpu {
 public:
  const int ordinal;

  explicit Gpu(int ordinal) : ordinal(ordinal) {
    check(cuInit(0));
    check(cuDeviceGet(&device_, ordinal));
    check(cuDevicePrimaryCtxRetain(&context_, device_));
    make_current();
    check(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
    check(cuMemHostAlloc(reinterpret_cast<void**>(&fault_word_), sizeof(int64_t), CU_MEMHOSTALLOC_DEVICEMAP));
    *fault_word_ = 0;
  }

  Gpu(const Gpu&) = delete;

  ~Gpu() {
    cuMemFreeHost(fault_word_);
    cuStreamDestroy(stream_);
  }

  CUstream stream() const { return stream_; }

  // Where a kernel reports a failed check. It is 0 until then.
  int64_t* fault_word() const { return fault_word_; }

  void make_current() const { check(cuCtxSetCurrent(context_)); }

  // Its compute capability, as in 90.
  int arch() const {
    int major, minor;
    check(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device_));
    check(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device_));
    return 10 * major + minor;
  }

  std::shared_ptr<void> allocate(size_t size) const {
    make_current();
    CUdeviceptr address;
    check(cuMemAlloc(&address, size ? size : 1));  // ONNX Runtime takes no null address, even for an empty tensor.
    return {reinterpret_cast<void*>(address), [](void* memory) { cuMemFree(CUdeviceptr(memory)); }};
  }

  Tensor with_memory(Tensor tensor) const {
    tensor.memory = allocate(tensor.size);
    return tensor;
  }

  // The tensor as ONNX Runtime takes it. That does not own the memory.
  Ort::Value value_of(const Tensor& tensor) const {
    Ort::MemoryInfo place("Cuda", OrtDeviceAllocator, ordinal, OrtMemTypeDefault);
    auto type = ONNXTensorElementDataType(element_type(tensor.dtype).onnx);
    const Shape& shape = tensor.shape;
    return Ort::Value::CreateTensor(place, tensor.memory.get(), tensor.size, shape.data(), shape.size(), type);
  }

  void write(CUdeviceptr address, const void* bytes, size_t size) const {
    make_current();
    if (size) check(cuMemcpyHtoDAsync(address, bytes, size, stream_));
    wait();
  }

  void write(const Tensor& tensor, const std::vector<char>& bytes) const {
    if (bytes.size() != tensor.size)
      throw std::runtime_error(tensor.name + " is " + tensor.dtype + " and takes " + std::to_string(tensor.size) +
                               " bytes at that shape, not " + std::to_string(bytes.size()));
    write(tensor.address(), bytes.data(), bytes.size());
  }

  // Fills the tensor from a file, where its bytes begin at `start`.
  void load(const Tensor& tensor, const std::filesystem::path& file, uint64_t start) const {
    for (uint64_t done = 0; done < tensor.size; done += Files::kBlockBytes) {
      std::vector<char> part = read_part(file, start + done, std::min(Files::kBlockBytes, tensor.size - done));
      write(tensor.address() + done, part.data(), part.size());
    }
  }

  void clear(const Tensor& tensor) const {
    make_current();
    if (tensor.size) check(cuMemsetD8Async(tensor.address(), 0, tensor.size, stream_));
    wait();
  }

  std::vector<char> read(const Tensor& tensor) const {
    make_current();
    std::vector<char> bytes(tensor.size);
    if (tensor.size) check(cuMemcpyDtoHAsync(bytes.data(), tensor.address(), tensor.size, stream_));
    wait();
    return bytes;
  }

  void wait() const { check(cuStreamSynchronize(stream_)); }

 private:
  CUdevice device_;
  CUcontext context_;
  CUstream stream_;
  int64_t* fault_word_;
};

}  // namespace kernel_lens
