// Runs an exported bundle on the GPU with no Python. kernel_lens/model.h does the work.
#include <algorithm>
#include <charconv>
#include <chrono>
#include <iostream>
#include <optional>

#include "kernel_lens/model.h"

constexpr char kUsage[] =
    R"(usage: run_model BUNDLE OUTPUT [--calls N] [--time N] [--no-replay] [[--method NAME] FILE:SHAPE...]...

Each FILE holds an input's raw values in row-major order, and SHAPE is like 37x32, or empty for a scalar.
Each --method starts a further call, with the inputs that follow. Without one, the bundle's first method is called.
A round makes the calls in turn, and --calls counts the rounds. The results of the last are written as OUTPUT/0.bin
and so on. --time makes that many more rounds, and prints their median time.)";

// One call on the command line.
struct Request {
  std::optional<std::string> method;
  std::vector<kernel_lens::HostTensor> inputs;
};

struct Arguments {
  std::filesystem::path bundle, output;
  std::vector<Request> requests;
  int64_t rounds = 1, timed_rounds = 0;
  bool replay = true;
};

using Calls = std::vector<std::unique_ptr<kernel_lens::Call>>;

static int64_t number(const std::string& text, int64_t least) {
  int64_t value;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least)
    throw std::runtime_error("'" + text + "' is no whole number from " + std::to_string(least));
  return value;
}

static kernel_lens::HostTensor read_input(const std::string& argument) {
  size_t colon = argument.rfind(':');
  if (colon == std::string::npos || argument.find_first_not_of("0123456789x", colon + 1) != std::string::npos)
    throw std::runtime_error("'" + argument + "' is not FILE:SHAPE, such as input.bin:8x32\n" + kUsage);
  kernel_lens::HostTensor tensor{{}, kernel_lens::read_file(argument.substr(0, colon))};
  std::istringstream sizes(argument.substr(colon + 1));
  for (std::string size; std::getline(sizes, size, 'x');) tensor.shape.push_back(number(size, 0));
  return tensor;
}

static Arguments parse(int argc, char** argv) {
  if (argc < 3) throw std::runtime_error(kUsage);
  Arguments parsed{argv[1], argv[2], {Request()}};
  for (int at = 3; at < argc; ++at) {
    std::string argument = argv[at];
    if (argument == "--no-replay")
      parsed.replay = false;
    else if (argument == "--calls" && at + 1 < argc)
      parsed.rounds = number(argv[++at], 1);
    else if (argument == "--time" && at + 1 < argc)
      parsed.timed_rounds = number(argv[++at], 1);
    else if (argument == "--method" && at + 1 < argc)
      parsed.requests.push_back({argv[++at], {}});
    else
      parsed.requests.back().inputs.push_back(read_input(argument));
  }
  if (parsed.requests.size() > 1 && parsed.requests[0].inputs.empty()) parsed.requests.erase(parsed.requests.begin());
  return parsed;
}

static void run_round(const Calls& calls) {
  for (const auto& call : calls) call->run();
}

static void write_results(const Calls& calls, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  size_t written = 0;
  for (const auto& call : calls) {
    for (const kernel_lens::Tensor& result : call->results) {
      auto path = folder / (std::to_string(written++) + ".bin");
      if (!std::ofstream(path, std::ios::binary).write(call->read(result).data(), result.size).flush())
        throw std::runtime_error("cannot write " + path.string());
      std::cout << "result: " << result.dtype << ' ' << nlohmann::json(result.shape) << '\n';
    }
  }
}

static double median_microseconds(const Calls& calls, int64_t rounds) {
  std::vector<double> times;
  while (rounds--) {
    auto begun = std::chrono::steady_clock::now();
    run_round(calls);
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
  kernel_lens::Bundle bundle(env, arguments.bundle);
  Calls calls;
  for (const Request& request : arguments.requests) {  // This is the first round.
    const std::string method = request.method.value_or(bundle.first_method());
    auto& call =
        *calls.emplace_back(std::make_unique<kernel_lens::Call>(bundle, method, request.inputs, arguments.replay));
    std::cout << "graph: " << call.graph.number << '\n';
    std::cout << "replay: " << (call.why_not_replayed.empty() ? "yes" : "no, since " + call.why_not_replayed) << '\n';
    call.run();
  }
  for (int64_t round = 1; round < arguments.rounds; ++round) run_round(calls);
  write_results(calls, arguments.output);
  if (arguments.timed_rounds) std::cout << "median us: " << median_microseconds(calls, arguments.timed_rounds) << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
