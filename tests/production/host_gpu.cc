// Stands in for a GPU under examples/cpp: the driver's memory is the host's, and the CUDA provider is the CPU's.
//
// With enable_cuda_graph it keeps ONNX Runtime's rules. The first run executes three times, and each later one uses
// that run's tensors, whatever it is given. KL_TEST_CAPTURE is "refused" or "on-host" for a graph that has no capture.
#include <cuda.h>
#include <onnxruntime_c_api.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#define SUCCEEDS(...)    \
  {                      \
    __VA_ARGS__;         \
    return CUDA_SUCCESS; \
  }

CUresult cuInit(unsigned) SUCCEEDS() CUresult cuGetErrorName(CUresult, const char**) SUCCEEDS() CUresult
    cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) SUCCEEDS() CUresult cuCtxSetCurrent(CUcontext) SUCCEEDS() CUresult
    cuStreamCreate(CUstream* stream, unsigned) SUCCEEDS(*stream = nullptr) CUresult cuStreamDestroy(CUstream)
        SUCCEEDS() CUresult cuStreamSynchronize(CUstream) SUCCEEDS() CUresult
    cuMemAlloc(CUdeviceptr* address, size_t size) SUCCEEDS(*address = CUdeviceptr(malloc(size))) CUresult
    cuMemFree(CUdeviceptr address) SUCCEEDS(free((void*)address)) CUresult
    cuMemHostAlloc(void** address, size_t size, unsigned) SUCCEEDS(*address = malloc(size)) CUresult
    cuMemFreeHost(void* address) SUCCEEDS(free(address)) CUresult
    cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t n, CUstream)
        SUCCEEDS(memcpy((void*)to, from, n)) CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t n, CUstream)
            SUCCEEDS(memcpy(to, (void*)from, n)) CUresult
    cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream) SUCCEEDS(memcpy((void*)to, (void*)from, n))

        extern "C" const OrtApiBase* __real_OrtGetApiBase();

static const OrtApi& real() { return *__real_OrtGetApiBase()->GetApi(ORT_API_VERSION); }

static bool captures, captured;
static std::vector<const OrtValue*> captured_inputs;
static std::vector<OrtValue*> captured_outputs;

static bool graph_is(const std::string& kind) { return getenv("KL_TEST_CAPTURE") && kind == getenv("KL_TEST_CAPTURE"); }

static OrtStatus* run(OrtSession* session, const OrtRunOptions* options, const char* const* input_names,
                      const OrtValue* const* inputs, size_t input_count, const char* const* output_names,
                      size_t output_count, OrtValue** outputs) noexcept {
  const char* graph = real().GetRunConfigEntry(options, "gpu_graph_id");
  int times = 1;
  if (captures && !(graph && strcmp(graph, "-1") == 0)) {
    if (graph_is("on-host")) return real().CreateStatus(ORT_FAIL, "a replay would skip the nodes on the CPU");
    if (!captured) {
      captured_inputs.assign(inputs, inputs + input_count);
      captured_outputs.assign(outputs, outputs + output_count);
      captured = true, times = 3;
    }
    inputs = captured_inputs.data(), outputs = captured_outputs.data();
  }
  OrtStatus* status = nullptr;
  while (times-- && !status)
    status = real().Run(session, options, input_names, inputs, input_count, output_names, output_count, outputs);
  return status;
}

static OrtApi with_stand_ins(OrtApi api) {
  api.Run = run;
  api.CreateMemoryInfo = [](const char*, OrtAllocatorType kind, int, OrtMemType type, OrtMemoryInfo** made) noexcept {
    return real().CreateCpuMemoryInfo(kind, type, made);
  };
  api.MemoryInfoGetDeviceType = [](const OrtMemoryInfo*, OrtMemoryInfoDeviceType* type) noexcept {
    *type = graph_is("on-host") ? OrtMemoryInfoDeviceType_CPU : OrtMemoryInfoDeviceType_GPU;
  };
  api.UpdateCUDAProviderOptions = [](OrtCUDAProviderOptionsV2*, const char* const* keys, const char* const* values,
                                     size_t count) noexcept -> OrtStatus* {
    for (size_t at = 0; at < count; ++at)
      if (strcmp(keys[at], "enable_cuda_graph") == 0) captures = *values[at] == '1';
    return nullptr;
  };
  api.SessionOptionsAppendExecutionProvider_CUDA_V2 = [](OrtSessionOptions*, const OrtCUDAProviderOptionsV2*) noexcept {
    if (!captures || !graph_is("refused")) return static_cast<OrtStatus*>(nullptr);
    return real().CreateStatus(ORT_FAIL, "This session cannot use the graph capture feature");
  };
  return api;
}

extern "C" const OrtApiBase* __wrap_OrtGetApiBase() {
  static const OrtApi api = with_stand_ins(real());
  static const OrtApiBase base{[](uint32_t) noexcept { return &api; }, __real_OrtGetApiBase()->GetVersionString};
  return &base;
}
