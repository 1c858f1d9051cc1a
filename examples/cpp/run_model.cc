// Runs an exported bundle on the GPU with no Python. model.h does the work.
#include <algorithm>
#include <charconv>
#include <chrono>
#include <iostream>

#include "model.h"

constexpr char kUsage[] = R"(usage: run_model BUNDLE OUTPUT [--calls N] [--time N] [--no-replay] FILE:SHAPE...

Each FILE holds an input's raw values in row-major order, and SHAPE is like 37x32, or empty for a scalar.
The results of the last of the --calls are written likewise, as OUTPUT/0.bin and so on.
--time makes that many more calls, and prints their median time.)";

struct Arguments {
  std::filesystem::path bundle, output;
  std::vector<example::HostTensor> inputs;
  int64_t calls = 1, timed_calls = 0;
  bool replay = true;
};

static int64_t number(const std::string& text, int64_t least) {
  int64_t value;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least)
    throw std::runtime_error("'" + text + "' is no whole number from " + std::to_string(least));
  return value;
}

static example::HostTensor read_input(const std::string& argument) {
  size_t colon = argument.rfind(':');
  if (colon == std::string::npos) throw std::runtime_error("'" + argument + "' is not FILE:SHAPE\n" + kUsage);
  example::HostTensor tensor{{}, example::read_file(argument.substr(0, colon))};
  std::istringstream sizes(argument.substr(colon + 1));
  for (std::string size; std::getline(sizes, size, 'x');) tensor.shape.push_back(number(size, 0));
  return tensor;
}

static Arguments parse(int argc, char** argv) {
  if (argc < 3) throw std::runtime_error(kUsage);
  Arguments parsed{argv[1], argv[2], {}};
  for (int at = 3; at < argc; ++at) {
    std::string argument = argv[at];
    if (argument == "--no-replay")
      parsed.replay = false;
    else if (argument == "--calls" && at + 1 < argc)
      parsed.calls = number(argv[++at], 1);
    else if (argument == "--time" && at + 1 < argc)
      parsed.timed_calls = number(argv[++at], 1);
    else
      parsed.inputs.push_back(read_input(argument));
  }
  return parsed;
}

static void write_results(example::Model& model, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  for (size_t at = 0; at < model.results.size(); ++at) {
    const example::Tensor& result = model.results[at];
    auto path = folder / (std::to_string(at) + ".bin");
    if (!std::ofstream(path, std::ios::binary).write(model.read(result).data(), result.size).flush())
      throw std::runtime_error("cannot write " + path.string());
    std::cout << "result: " << result.dtype << ' ' << nlohmann::json(result.shape) << '\n';
  }
}

static double median_microseconds(example::Model& model, int64_t calls) {
  std::vector<double> times;
  while (calls--) {
    auto begun = std::chrono::steady_clock::now();
    model.run();
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - begun).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

int main(int argc, char** argv) try {
  Arguments arguments = parse(argc, argv);
  if (!OrtGetApiBase()->GetApi(ORT_API_VERSION))
    throw std::runtime_error("ONNX Runtime is older than the headers that this was built with");
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "run_model");
  example::Model model(env, arguments.bundle, arguments.inputs, arguments.replay);
  std::cout << "replay: " << (model.why_not_replayed.empty() ? "yes" : "no, since " + model.why_not_replayed) << '\n';
  for (int64_t call = 0; call < arguments.calls; ++call) model.run();
  write_results(model, arguments.output);
  if (arguments.timed_calls) std::cout << "median us: " << median_microseconds(model, arguments.timed_calls) << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
