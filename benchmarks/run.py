"""Times kernel-lens beside PyTorch's ways to run a model. It writes results.json, chart.svg and sweep.jsonl."""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compiling
import everyday
import report
import serving
import torch
import triton
import worker
from language_model import SYSTEMS as LLM_SYSTEMS
from language_model import run_language_model
from model_worker import MODELS, profile
from model_worker import SYSTEMS as MODEL_SYSTEMS
from processes import Deadline, Processes
from real_models import TENSORRT_WORKER, WAVES, Wave
from systems import CORPUS, ROOT, SYSTEMS, WORKLOADS

import cpp_example

ROUNDS = 3
# A slow compiler has a process for each group. The decoder comes first, so that it meets empty caches.
GROUPS = (
    ("decoder_1x16", "matmul_4096"),
    ("decoder_8x512",),
    ("liger_llama",),
    ("one_launch", "chain_64", "stream_1gb"),
)
SLOW_COMPILERS = {"aot_inductor", "torch_compile", "reduce_overhead"}
# These take long to compile each model, and the plain twin already shows `torch.compile` at its best.
ON_REQUEST = {"reduce_overhead", "aot_inductor"}
# The call of each system whose time by kernel is kept.
PROFILED = {"bare_replay": "bare replay", "kernel_lens": "bound"}
EVERYDAY = {"compiling": compiling.measure, "chat": compiling.chat_seconds, "weights": everyday.measure}
FIRST_RESULT = {
    "kl-ort": "import sys, numpy, kl_ort; kl_ort.load(sys.argv[1]).run(numpy.ones((1, 16, 1024), 'float16'))",
    "eager": "import torch; from corpus.workloads import Decoder; torch.set_default_device('cuda');"
    "torch.set_default_dtype(torch.half); torch.set_grad_enabled(False); Decoder()(torch.ones(1, 16, 1024)).cpu()",
}


def usable(systems):
    return [system for system in systems if system != "tensorrt" or importlib.util.find_spec(system)]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    names, extras = [system.__name__ for system in SYSTEMS], ["compile", "rotation", "start", "memory", "long"]
    model_systems = [*MODEL_SYSTEMS, TENSORRT_WORKER]
    usual = [system for system in model_systems if system not in ON_REQUEST]
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--model-systems", nargs="*", choices=model_systems, default=usable(usual))
    parser.add_argument("--one-wave", action="store_true", help="compile all the models at once, if they fit the card")
    parser.add_argument("--sweep", nargs="*", default=["*"], metavar="PATTERN", help="parts of the operators' names")
    parser.add_argument("--llm", nargs="*", choices=LLM_SYSTEMS, default=usable(LLM_SYSTEMS))
    parser.add_argument("--serving", nargs="*", choices=serving.MODELS, default=list(serving.MODELS))
    parser.add_argument("--vllm-python", help="an interpreter that has vLLM, to time it beside the scheduler")
    parser.add_argument("--everyday", nargs="*", choices=EVERYDAY, default=list(EVERYDAY))
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="*", choices=names, default=names)
    parser.add_argument("--extras", nargs="*", choices=extras, default=extras)
    parser.add_argument("--tensorrt-python", help="an interpreter that has TensorRT and kl-trt")
    parser.add_argument("--seconds", type=float, help="a limit for the models and the sweep. No step starts after it")
    return parser.parse_args()


class Bench:
    """All compiling happens side by side. Then one process at a time is timed, while the rest sleep."""

    def __init__(self, options, folder):
        self.options, self.folder, self.processes, self.config = options, folder, Processes(folder), None
        self.deadline = Deadline.after(options.seconds)
        self.ask, self.ask_once = self.processes.ask, self.processes.ask_once
        self.systems = [system for system in SYSTEMS if system.__name__ in options.systems]
        self.engines = [name for name in options.workloads if name in CORPUS and options.tensorrt_python]
        self.results = {"us": {name: {} for name in options.workloads}, "prepare_s": {}, "models": {}, "llm": {}}

    def ask_system(self, system, name, function, *arguments):
        group = [name in names for names in GROUPS].index(True) if system.__name__ in SLOW_COMPILERS else 0
        return self.ask(f"{system.__name__}-{group}", function, *arguments)

    def export(self, backend, name):
        return self.ask(backend, worker.export, name, backend, self.folder / f"{backend}-{name}", self.config)

    def on_tensorrt(self, name):
        return self.processes.on_tensorrt(self.options.tensorrt_python, self.folder / f"tensorrt-{name}")

    def build_engine(self, name, exported):
        exported.result()
        self.on_tensorrt(name)

    def first_result(self, label):
        begun, code = time.perf_counter(), f"{FIRST_RESULT[label]}; import os; os._exit(0)"
        self.processes.script(sys.executable, "-c", code, self.folder / "onnx-decoder_1x16").check_returncode()
        return time.perf_counter() - begun

    def models(self):
        has_cpp = self.options.models and os.environ.get("KL_TEST_ORT_INCLUDE")
        cpp = self.ask_once("C++ builder", cpp_example.build, self.folder) if has_cpp else None
        for wave in [MODELS] if self.options.one_wave else WAVES:
            names = [name for name in wave if name in self.options.models]
            if names and not self.deadline.has_passed():
                Wave(self.processes, names, self.options, self.deadline, self.results["models"], self.save).run(cpp)

    def sweep(self):
        # Each worker imports this file, and those of other systems must not import kernel-lens with it.
        from sweep import run_sweep

        if self.options.sweep:
            run_sweep(self.options.sweep, self.options.out, self.deadline)

    def save(self):
        (self.options.out / "results.json").write_text(json.dumps(self.results, indent=1) + "\n")

    def llm(self):
        run_language_model(self.processes, self.options.llm, self.results["llm"])

    def serving(self):
        for name in self.options.serving:  # An 80 GB card holds one model at a time, with vLLM's copy.
            prepared = serving.prepare(self.processes, [name], self.options.vllm_python)
            serving.measure(self.processes, *prepared, self.results.setdefault("serving", {}))
            self.processes.close()

    def everyday(self):
        for name in self.options.everyday:
            self.results.setdefault("everyday", {})[name] = self.ask_once(name, EVERYDAY[name]).result()

    def tune(self):
        """The matmul is tuned once, on an idle GPU, and every system gets that config."""
        tuned = self.ask_once("tuner", worker.tune)
        for system, names in itertools.product(self.systems, GROUPS):
            self.ask_system(system, names[0], int)  # It starts meanwhile.
        self.config = tuned.result()

    def prepare(self):
        extras = self.options.extras
        names = [name for names in GROUPS for name in names if name in self.options.workloads]
        asked = {
            (system.__name__, name): self.ask_system(system, name, worker.prepare, system, name, self.config)
            for system in self.systems
            for name in names
        }
        depths = {n: self.ask_once(f"{n} layers", worker.compile_seconds, n) for n in (8, 80) if "compile" in extras}
        # Builders that share a GPU slow each other greatly, and misjudge their kernels.
        with ThreadPoolExecutor(1) as builder, ThreadPoolExecutor(1) as threads:
            others = [
                builder.submit(self.build_engine, n, self.export("tensorrt", n)) for n in names if n in self.engines
            ]
            if "rotation" in extras:
                others.append(self.ask("rotation", worker.prepare_rotation))
            if "start" in extras:
                others += [self.export("onnx", "decoder_1x16"), threads.submit(self.first_result, "eager")]
            if "memory" in extras:
                others += [
                    self.export("onnx", "decoder_8x512"),
                    *(self.ask(f"{k} memory", int) for k in ("eager", "run")),
                ]
            for future in others:
                future.result()
        for (system, name), future in asked.items():
            self.results["prepare_s"].setdefault(name, {})[system] = future.result()
        self.results["compile_s"] = {layers: future.result() for layers, future in depths.items()}

    def latency(self):
        for name, row in self.results["us"].items():
            rounds = {}
            for system in self.systems * ROUNDS:
                for label, time_us in self.ask_system(system, name, worker.measure, name).result().items():
                    rounds.setdefault(label, []).append(time_us)
            row.update({label: statistics.median(times) for label, times in rounds.items()})
        for name, row in self.results["us"].items():
            for system in (system for system in self.systems if PROFILED.get(system.__name__) in row):
                kernels = self.ask_system(system, name, profile, name).result()
                self.results.setdefault("profile", {}).setdefault(name, {})[PROFILED[system.__name__]] = kernels

    def tensorrt(self):
        for name in self.engines:
            if (done := self.on_tensorrt(name)).returncode == 0:
                found = json.loads(done.stdout.splitlines()[-1])
                self.results["us"][name]["run on tensorrt"] = found["run_us"]
                self.results["tensorrt"] = found["tensorrt"]

    def rotation(self):
        self.results["rotation_us"] = self.ask("rotation", worker.measure_rotation).result()
        self.results["many_shapes"] = self.ask("rotation", worker.measure_many_shapes).result()

    def memory(self):
        runs = {"eager": (None, 20), "run": (self.folder / "onnx-decoder_8x512", 2_000)}
        self.results["memory_mib"] = {
            label: self.ask(f"{label} memory", worker.memory_mib, *run).result() for label, run in runs.items()
        }

    def start(self):
        self.results["start_s"] = {label: self.first_result(label) for label in FIRST_RESULT}


def main():
    options = parse()
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs an NVIDIA GPU.")
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        bench = Bench(options, Path(folder))
        bench.results |= {
            "card": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "triton": triton.__version__,
        }
        extras = [extra for extra in options.extras if extra not in ("compile", "long")]
        try:
            small = ("tune", "prepare", "latency", "tensorrt", *extras) if options.workloads else ()
            for step in ("models", "sweep", "llm", "serving", "everyday", *small):
                if bench.deadline.has_passed():
                    break
                begun = time.perf_counter()
                getattr(bench, step)()
                print(f"{step}: {time.perf_counter() - begun:.0f} s", flush=True)
        finally:
            bench.save()
            print(report.tables(bench.results), flush=True)
            bench.processes.close()
    if (bench.results["models"] or options.workloads) and importlib.util.find_spec("matplotlib"):
        report.chart(bench.results, options.out / "chart.svg")


if __name__ == "__main__":
    main()
