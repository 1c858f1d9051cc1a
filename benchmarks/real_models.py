"""Times the models of deployed sizes. A few at a time compile side by side, and then one process at a time is timed."""

import statistics
from concurrent.futures import wait

import model_worker
import worker

ROUNDS = 3
# An 80 GB card holds the processes of one wave.
WAVES = (
    ("gated_delta_2x2048", "llama_prefill_2048", "resnet_32"),
    ("llama_prefill_128", "bert_32x256"),
    ("llama_decode", "vit_32"),
)
LONG = "static", "llama_prefill_2048"  # This process also compiles for a long prompt.


def outcome(future):
    return repr(future.exception()) if future.exception() else future.result()


def run_models(processes, names, systems, cpp_program, results):
    """It fills `results`, by model, as it goes. `cpp_program` is a future of the built C++ example, or None."""
    for wave in WAVES:
        pairs = [(s, n) for n in wave if n in names for s in systems if (s, n) != ("twin", "gated_delta_2x2048")]

        def ask(system, name, function, *arguments):
            return processes.ask(f"{system}-{name}", function, *arguments)

        prepared = {pair: ask(*pair, model_worker.prepare, *pair) for pair in pairs}
        errors = {name: ask(system, name, model_worker.errors) for system, name in pairs if system == "static"}
        long = ask(*LONG, model_worker.compile_long_prefill) if LONG in pairs else None
        for (system, name), future in prepared.items():
            found = results.setdefault(name, {"us": {}, "prepare_s": {}, "memory_mib": {}, "profile": {}})
            found["prepare_s"][system] = future.result()
        for name, future in errors.items():
            results[name]["error"] = outcome(future)
        wait([long] if long else [])
        pairs = [pair for pair in pairs if not isinstance(prepared[pair].result(), str)]
        rounds = {}
        for system, name in pairs * ROUNDS:
            for label, time_us in ask(system, name, worker.measure, name, 10).result().items():
                rounds.setdefault((name, label), []).append(time_us)
        for (name, label), times in rounds.items():
            results[name]["us"][label] = statistics.median(times)
        for system, name in pairs:
            if system in ("static", "eager"):
                results[name]["memory_mib"][system] = ask(system, name, model_worker.memory_mib).result()
            if system == "static" and cpp_program:
                results[name]["cpp"] = outcome(ask(system, name, model_worker.in_cpp, cpp_program.result()))
            if system == "dynamic" and (length := model_worker.OTHER_LENGTHS.get(name)):
                results[name]["other_length_us"] = outcome(ask(system, name, model_worker.other_length_us, length))
            if system in ("static", "dynamic", "tensorrt"):
                results[name]["profile"][system] = ask(system, name, model_worker.profile, name).result()
        if long:
            timed = long if long.exception() else ask(*LONG, model_worker.long_prefill)
            results[LONG[1]]["long_ms"] = outcome(timed)
        processes.close()
