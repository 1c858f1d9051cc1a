// Runs an exported bundle on the GPU through ONNX Runtime's C API, with no Python.
//
//   run_model MODEL.onnx LIBRARY.so INPUT OUTPUT SIZE...
//
// The model takes one float32 tensor, whose shape is SIZE..., and its first result is float32 too.
// INPUT and OUTPUT are files of raw values in row-major order.
#include <onnxruntime_c_api.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

static const OrtApi* ort;

[[noreturn]] static void fail(const char* message) {
  std::cerr << "error: " << message << '\n';
  std::_Exit(1);
}

static void check(OrtStatus* status) {
  if (status) fail(ort->GetErrorMessage(status));
}

static OrtSession* open_session(OrtEnv* env, const char* model, const char* library) {
  OrtSessionOptions* options;
  check(ort->CreateSessionOptions(&options));
  check(ort->SetSessionGraphOptimizationLevel(options, ORT_ENABLE_EXTENDED));
  check(ort->RegisterCustomOpsLibrary_V2(options, library));

  // ONNX Runtime multiplies float32 matrices as TF32 by default, and PyTorch does not.
  OrtCUDAProviderOptionsV2* cuda;
  const char *key = "use_tf32", *value = "0";
  check(ort->CreateCUDAProviderOptions(&cuda));
  check(ort->UpdateCUDAProviderOptions(cuda, &key, &value, 1));
  check(ort->SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda));
  ort->ReleaseCUDAProviderOptions(cuda);

  OrtSession* session;
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

// The values are in host memory. ONNX Runtime copies them to the GPU, and the result back.
static OrtValue* run(OrtSession* session, std::vector<char>& bytes, const std::vector<int64_t>& shape) {
  OrtAllocator* allocator;
  char *input_name, *output_name;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));

  OrtValue *input, *output = nullptr;
  check(ort->CreateTensorWithDataAsOrtValue(allocator->Info(allocator), bytes.data(), bytes.size(), shape.data(),
                                            shape.size(), ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->Run(session, nullptr, &input_name, &input, 1, &output_name, 1, &output));
  ort->ReleaseValue(input);
  allocator->Free(allocator, input_name);
  allocator->Free(allocator, output_name);
  return output;
}

static void write_floats(OrtValue* tensor, const char* path) {
  OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType type;
  size_t count;
  void* data;
  check(ort->GetTensorTypeAndShape(tensor, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetTensorShapeElementCount(info, &count));
  check(ort->GetTensorMutableData(tensor, &data));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) fail("the model's first result is not float32");
  std::ofstream file(path, std::ios::binary);
  if (!file.write(static_cast<char*>(data), count * sizeof(float)).flush()) fail("cannot write OUTPUT");
}

int main(int argc, char** argv) {
  if (argc < 5) fail("usage: run_model MODEL.onnx LIBRARY.so INPUT OUTPUT SIZE...");
  std::ifstream file(argv[3], std::ios::binary);
  if (!file) fail("cannot read INPUT");
  std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  std::vector<int64_t> shape;
  size_t expected = sizeof(float);
  for (int i = 5; i < argc; ++i) expected *= shape.emplace_back(std::atoll(argv[i]));
  if (bytes.size() != expected) fail("INPUT does not hold a float32 tensor of that shape");

  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) fail("ONNX Runtime is older than the header that this was built with");
  OrtEnv* env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "run_model", &env));
  OrtSession* session = open_session(env, argv[1], argv[2]);
  OrtValue* output = run(session, bytes, shape);
  write_floats(output, argv[4]);
  ort->ReleaseValue(output);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
}
