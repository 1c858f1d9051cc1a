"""Times the models of deployed sizes. A few at a time compile side by side, and then one process at a time is timed."""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor, wait

import model_worker
import worker
from processes import Deadline

ROUNDS = 3
# An 80 GB card holds the processes of one wave.
WAVES = (
    ("gated_delta_2x2048", "llama_prefill_2048", "resnet_32"),
    ("llama_prefill_128", "bert_32x256"),
    ("llama_decode", "vit_32"),
    ("flux", "hifigan"),
    ("sd15_unet", "sam_encoder"),
    ("sd_vae_decoder", "unet3d"),
    ("llama8b_prefill_8192", "bert_float32_8x128"),
    ("llama8b_float8_2048", "flux_float8"),
    ("llama8b_bfloat16_decode_1", "llama8b_int4_decode_1", "llama8b_int8_decode_1", "llama8b_float8_decode_1"),
    ("llama8b_bfloat16_decode_8", "llama8b_int4_decode_8", "llama8b_int8_decode_8", "llama8b_float8_decode_8"),
)
LONG = "static", "llama_prefill_2048"  # This process also compiles for a long prompt.
# The system that exports a bundle, and runs it in the interpreter that `--tensorrt-python` names.
TENSORRT_WORKER = "tensorrt_worker"
PROFILED = ("static", "dynamic", "tensorrt", "twin")
# Compiling ends this long before the deadline, and earlier for each process, to leave time for the measurements.
_RESERVED_SECONDS, _SECONDS_PER_PROCESS = 20, 0.8


class Wave:
    """Some models on some systems, with a process for each pair.

    It fills `results`, by model, and calls `save` after each step. A process that fails, or is not ready in time,
    loses only its own figures.
    """

    def __init__(self, processes, names, options, deadline, results, save):
        self._processes = processes
        self._options = options
        self._deadline = deadline
        self._results = results
        self._save = save
        systems = [system for system in options.model_systems if system != TENSORRT_WORKER]
        self._pairs = [(system, name) for name in names for system in systems if model_worker.applies(system, name)]
        self._engines = names if TENSORRT_WORKER in options.model_systems and options.tensorrt_python else []
        for name in names:
            results[name] = {"us": {}, "prepare_s": {}, "memory_mib": {}, "profile": {}, "failures": []}

    def run(self, cpp_program):
        """`cpp_program` is a future of the built C++ host, or None."""
        # The profiler slows each later replay in its process, so the short calls are all timed before it.
        steps = [self._prepare, self._time, self._time_engines, lambda: self._time_variations(cpp_program)]
        steps += [self._profile, self._errors, self._memory, self._long_prompt]
        for step in steps:
            if not self._deadline.has_passed():
                step()
                self._save()
        self._processes.close()

    def _ask(self, pair, function, *arguments):
        return self._processes.ask("-".join(pair), function, *arguments)

    def _answer(self, pair, what, future):
        """The future's result. If it fails, or the deadline passes, that is noted and this gives None."""
        try:
            return future.result(self._deadline.left())
        except Exception as error:
            self._results[pair[1]]["failures"].append(f"{what} of {pair[0]}: {worker.describe(error)}")
            return None

    def _of(self, *systems):
        return [pair for pair in self._pairs if pair[0] in systems]

    def _prepare(self):
        count = len(self._pairs) + len(self._engines)
        limit = Deadline(self._deadline.end - _RESERVED_SECONDS - _SECONDS_PER_PROCESS * count)
        futures = {pair: self._ask(pair, model_worker.prepare, *pair) for pair in self._pairs}
        threads = ThreadPoolExecutor(max(len(self._engines), 1))
        futures |= {(TENSORRT_WORKER, name): threads.submit(self._build_engine, name, limit) for name in self._engines}
        done, _ = wait(futures.values(), limit.left())
        for (system, name), future in futures.items():
            if future not in done:
                seconds = "it was not ready within the time limit"
            elif future.exception():
                seconds = worker.describe(future.exception())
            else:
                seconds = future.result()
            self._results[name]["prepare_s"][system] = seconds
            if isinstance(seconds, str):
                self._processes.kill(f"{system}-{name}")
        threads.shutdown()
        self._pairs = [pair for pair in self._pairs if self._is_ready(*pair)]
        self._engines = [name for name in self._engines if self._is_ready(TENSORRT_WORKER, name)]

    def _is_ready(self, system, name):
        return not isinstance(self._results[name]["prepare_s"][system], str)

    def _bundle(self, name):
        return self._processes.folder / f"exported-{name}"

    def _build_engine(self, name, limit):
        """Export the model, and run it once, which leaves its engine in the cache. Returns the seconds of `compile`."""
        exported = self._ask((TENSORRT_WORKER, name), model_worker.export_for_tensorrt, name, self._bundle(name))
        seconds = exported.result(limit.left())
        self._processes.kill(f"{TENSORRT_WORKER}-{name}")
        self._run_engine(name, limit)
        return seconds

    def _run_engine(self, name, limit):
        done = self._processes.on_tensorrt(self._options.tensorrt_python, self._bundle(name), timeout=limit.left())
        if done.returncode:
            raise RuntimeError(f"tensorrt_worker.py ended with {done.returncode}, and its error is above")
        found = json.loads(done.stdout.splitlines()[-1])
        self._results[name]["tensorrt_error"] = found["error"]
        return found["run_us"]

    def _time(self):
        rounds = {}
        for pair in self._pairs * ROUNDS:
            if self._deadline.has_passed():
                return
            name = pair[1]
            times = self._answer(pair, "timing", self._ask(pair, worker.measure, name, 10)) or {}
            for label, time_us in times.items():
                rounds.setdefault((name, label), []).append(time_us)
                self._results[name]["us"][label] = statistics.median(rounds[name, label])

    def _time_engines(self):
        """The workers load side by side, and take turns to time."""
        with ThreadPoolExecutor(max(len(self._engines), 1)) as threads:
            futures = {name: threads.submit(self._run_engine, name, self._deadline) for name in self._engines}
        for name, future in futures.items():
            if time_us := self._answer((TENSORRT_WORKER, name), "timing", future):
                self._results[name]["us"].setdefault("run on tensorrt", time_us)

    def _time_variations(self, cpp_program):
        for pair in self._pairs:
            system, name = pair
            if system == "static" and cpp_program:
                future = self._ask(pair, model_worker.in_cpp, cpp_program.result())
                self._results[name]["cpp"] = self._answer(pair, "the C++ host", future)
            if system == "dynamic" and (length := model_worker.OTHER_LENGTHS.get(name)):
                future = self._ask(pair, model_worker.other_length_us, length)
                self._results[name]["other_length_us"] = self._answer(pair, "another length", future)

    def _profile(self):
        futures = {pair: self._ask(pair, model_worker.profile, pair[1]) for pair in self._of(*PROFILED)}
        for (system, name), future in futures.items():
            self._results[name]["profile"][system] = self._answer((system, name), "the profile", future) or {}

    def _errors(self):
        """The runs in a wider type need memory, so the processes that have done their work end first."""
        for system, name in self._pairs:
            if system not in ("static", "eager"):
                self._processes.kill(f"{system}-{name}")
        futures = {pair: self._ask(pair, model_worker.errors, pair[1]) for pair in self._of("static")}
        for pair, future in futures.items():
            self._results[pair[1]]["error"] = self._answer(pair, "the error", future)

    def _memory(self):
        if "memory" in self._options.extras:
            for pair in self._of("static", "eager"):
                system, name = pair
                future = self._ask(pair, model_worker.memory_mib)
                self._results[name]["memory_mib"][system] = self._answer(pair, "the memory", future)

    def _long_prompt(self):
        if "long" in self._options.extras and LONG in self._pairs:
            future = self._ask(LONG, model_worker.long_prefill)
            self._results[LONG[1]]["long_ms"] = self._answer(LONG, "the long prompt", future)
