// Presents each op of `kOps` to ONNX Runtime. Include it after the generated tables.
#pragma once

#include "kl_ort_abi.h"
#include "kl_ort_pool.h"
#include "kl_runtime.h"

namespace kl::ort {

#define KL_ORT(call) \
  if (Status status = (call)) return status

struct Adapter : CustomOp {
  const Op* op;
};

inline const Op& op_of(const CustomOp* self) { return *static_cast<const Adapter*>(self)->op; }

struct Kernel {
  const Api* api;
  const Op* op;
  char node[];
};

inline Status create(const CustomOp* self, const Api* api, const void* info, void** made) {
  size_t size = 0;
  KL_ORT(api->KernelInfo_GetNodeName(info, nullptr, &size));
  auto* kernel = static_cast<Kernel*>(calloc(1, sizeof(Kernel) + size + 1));
  if (!kernel) return api->CreateStatus(kFail, "kernel-lens: the host is out of memory.");
  kernel->api = api;
  kernel->op = &op_of(self);
  *made = kernel;
  return api->KernelInfo_GetNodeName(info, kernel->node, &size);
}

inline Status read_input(const Api& api, void* context, int position, Shape& shape, void*& data) {
  void *value, *info;
  size_t rank = 0;
  KL_ORT(api.KernelContext_GetInput(context, position, &value));
  KL_ORT(api.GetTensorMutableData(value, &data));
  KL_ORT(api.GetTensorTypeAndShape(value, &info));
  Status status = api.GetDimensionsCount(info, &rank);
  shape.rank = int(rank);
  if (!status && rank <= kMaxRank) status = api.GetDimensions(info, shape.dims, rank);
  api.ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

inline Status make_output(const Api& api, void* context, int position, const Int* dims, int rank, void*& data) {
  void* value;
  KL_ORT(api.KernelContext_GetOutput(context, position, dims, rank, &value));
  return api.GetTensorMutableData(value, &data);
}

// The host's request for a session's cuBLAS handle, which only a running op can get at. An op that runs on `stream`
// stores the handle in `cublas`. See kl_ort_find_cublas.
static struct {
  void *stream, *cublas;
} asked;

inline void find_cublas(const Api& api, void* context, void* stream) {
  if (!stream || stream != acquire(asked.stream)) return;
  succeeded(api, api.KernelContext_GetResource(context, 1, kCublasHandle, &asked.cublas));
}

inline Status compute(void* self, void* context) {
  const Kernel& kernel = *static_cast<Kernel*>(self);
  const Api& api = *kernel.api;
  const Op& op = *kernel.op;
  Shape shapes[kMaxBuffers];
  void *inputs[kMaxBuffers], *outputs[kMaxBuffers], *scratch = nullptr, *stream = nullptr;
  for (int i = 0; i < op.input_count; ++i) KL_ORT(read_input(api, context, i, shapes[i], inputs[i]));
  Plan planned;
  Error error;
  if (!plan(op, shapes, planned, error)) return api.CreateStatus(kInvalidArgument, error.text);
  for (int i = 0; i < op.buffer_count; ++i) {
    int position = op.buffers[i].writes;
    const Shape& shape = planned.shapes[i];
    if (position >= 0) KL_ORT(make_output(api, context, position, shape.dims, shape.rank, outputs[position]));
  }
  if (op.scratch) KL_ORT(make_output(api, context, op.output_count, &planned.scratch_bytes, 1, scratch));
  KL_ORT(api.KernelContext_GetGPUComputeStream(context, &stream));
  find_cublas(api, context, stream);
  if (launch(op, kernel.node, planned, inputs, outputs, scratch, stream, error)) return nullptr;
  return api.CreateStatus(kFail, error.text);
}

// Lists the pairs of an input and an output that may share their memory, and returns their count.
// ONNX Runtime does not say which op it asks about, so each op gets a function of its own.
template <int kIndex>
size_t may_share(int** inputs, int** outputs) {
  static int reads[kMaxBuffers], writes[kMaxBuffers];
  size_t count = 0;
  for (int i = 0; i < kOps[kIndex]->buffer_count; ++i) {
    const Buffer& buffer = kOps[kIndex]->buffers[i];
    if (buffer.reads < 0 || buffer.writes < 0) continue;
    reads[count] = buffer.reads;
    writes[count++] = buffer.writes;
  }
  *inputs = reads;
  *outputs = writes;
  return count;
}

inline void describe(Adapter& adapter, const Op& op, size_t (*sharing)(int**, int**)) {
  adapter.op = &op;
  adapter.version = kApiVersion;
  adapter.GetName = [](const CustomOp* self) { return op_of(self).op_type; };
  adapter.GetExecutionProviderType = [](const CustomOp*) -> const char* {
    return driver.substitute ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  };
  adapter.GetInputTypeCount = [](const CustomOp* self) { return size_t(op_of(self).input_count); };
  adapter.GetInputType = [](const CustomOp* self, size_t i) { return op_of(self).input(i).onnx_type; };
  adapter.GetOutputTypeCount = [](const CustomOp* self) {
    return size_t(op_of(self).output_count + (op_of(self).scratch != nullptr));
  };
  adapter.GetOutputType = [](const CustomOp* self, size_t i) {
    return int(i) < op_of(self).output_count ? op_of(self).output(i).onnx_type : kUint8;
  };
  auto required_in_device_memory = [](const CustomOp*, size_t) { return 0; };
  adapter.GetInputCharacteristic = adapter.GetOutputCharacteristic = required_in_device_memory;
  adapter.GetInputMemoryType = required_in_device_memory;
  auto one = [](const CustomOp*) { return 1; };
  adapter.GetVariadicInputMinArity = adapter.GetVariadicInputHomogeneity = one;
  adapter.GetVariadicOutputMinArity = adapter.GetVariadicOutputHomogeneity = adapter.GetStartVersion = one;
  adapter.GetEndVersion = [](const CustomOp*) { return INT32_MAX; };
  adapter.CreateKernelV2 = create;
  adapter.KernelComputeV2 = compute;
  adapter.KernelDestroy = free;
  adapter.GetMayInplace = sharing;
  adapter.ReleaseMayInplace = [](int*, int*) {};
}

// Describes the op FindCublas, which only looks for cuBLAS. A graph with no launch gets one such node when it is
// loaded. The op has one empty output, since ONNX Runtime would drop a node that has none.
inline void describe_finder(Adapter& adapter) {
  static const Op finder{"FindCublas", "FindCublas"};
  describe(adapter, finder, [](int**, int**) { return size_t(0); });
  adapter.GetOutputTypeCount = [](const CustomOp*) { return size_t(1); };
  adapter.KernelComputeV2 = [](void* self, void* context) -> Status {
    const Api& api = *static_cast<Kernel*>(self)->api;
    const Int empty = 0;
    void *output, *stream = nullptr;
    KL_ORT(api.KernelContext_GetOutput(context, 0, &empty, 1, &output));
    KL_ORT(api.KernelContext_GetGPUComputeStream(context, &stream));
    find_cublas(api, context, stream);
    return nullptr;
  };
}

static Adapter adapters[kOpCount ? kOpCount : 1];

template <int kFirst, int kCount>
void describe_all() {
  if constexpr (kCount == 1) {
    describe(adapters[kFirst], *kOps[kFirst], may_share<kFirst>);
  } else if constexpr (kCount > 1) {
    describe_all<kFirst, kCount / 2>();
    describe_all<kFirst + kCount / 2, kCount - kCount / 2>();
  }
}

// Sessions keep pointers to the domain and its ops, so one of each lasts as long as the process.
static Status register_ops(void* options, const Api& api) {
  static bool busy;
  static void* domain;
  Lock lock(busy);
  registered_api = &api;
  if (!domain) {
    void* made;
    describe_all<0, kOpCount>();
    if (kOpCount == 0) describe_finder(adapters[0]);
    KL_ORT(api.CreateCustomOpDomain("kernel_lens", &made));
    for (Adapter& adapter : adapters) KL_ORT(api.CustomOpDomain_Add(made, &adapter));
    domain = made;
  }
  return api.AddCustomOpDomain(options, domain);
}

}  // namespace kl::ort

// Asks the ops that run on `stream` for their cuBLAS handle, and returns the handle found since the previous call.
// So a host calls it with its stream, runs the session, and calls it with null to get the handle.
KL_EXPORT void* kl_ort_find_cublas(void* stream) {
  kl::release(kl::ort::asked.stream, stream);
  return __atomic_exchange_n(&kl::ort::asked.cublas, nullptr, __ATOMIC_ACQ_REL);
}

KL_EXPORT kl::ort::Status RegisterCustomOps(void* options, const kl::ort::ApiBase* base) {
  if (const kl::ort::Api* api = base->GetApi(kl::ort::kApiVersion)) return kl::ort::register_ops(options, *api);
  return base->GetApi(1)->CreateStatus(kl::ort::kFail, "kernel-lens: upgrade ONNX Runtime to 1.18 or newer.");
}
