"""Times single operators on `onnx` against eager in a CUDA graph. It writes sweep.jsonl, with a line for each case."""

import argparse
import fnmatch
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sweep_worker
import torch
from processes import Deadline, Processes
from report import table
from sweep_cases import CASES
from systems import ROOT

CASE_SECONDS = 90
# The most that a case may take, over eager's time.
TARGET = 1.25
FAMILY_TARGETS = {"fft": 2, "recurrent": 2}
# A new worker imports PyTorch before its case's own timeout starts.
_START_SECONDS = 30


def matching(patterns):
    """The names of the cases that contain any of the patterns, in which `*` stands for any text."""
    unknown = [pattern for pattern in patterns if not fnmatch.filter(CASES, f"*{pattern}*")]
    if unknown:
        sys.exit(f"No case matches {unknown}. `sweep.py --list` names them.")
    return [name for name in CASES if any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns)]


class Sweep:
    """Runs cases in worker processes, and appends each result to the file `path` as it comes."""

    def __init__(self, path, deadline, *, workers=None, case_seconds=CASE_SECONDS, keep_source=False):
        self._path = path
        self._deadline = deadline
        self._workers = workers or len(os.sched_getaffinity(0))
        self._case_seconds = case_seconds
        self._keep_source = keep_source
        self._writing = threading.Lock()

    def run(self, names):
        """Run the cases, until the deadline. One that the deadline cuts short leaves no result."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            processes = Processes(Path(folder))
            threads = ThreadPoolExecutor(self._workers)
            try:
                for future in [threads.submit(self._run_case, name, processes, Path(folder)) for name in names]:
                    future.result()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
                processes.close()

    def _run_case(self, name, processes, folder):
        """Each thread drives one process, which is replaced if it fails."""
        if self._deadline.has_passed():
            return
        process, stack_file = f"sweep-{threading.get_ident()}", folder / f"{name}.stack"
        limit = self._deadline.within(self._case_seconds + _START_SECONDS)
        begun, found = time.perf_counter(), None
        try:
            arguments = name, self._keep_source, stack_file, self._case_seconds
            found = processes.ask(process, sweep_worker.run_case, *arguments).result(limit.left())
            processes.ask(process, sweep_worker.free_memory).result(limit.left())
        except Exception:
            processes.kill(process)
        seconds = time.perf_counter() - begun
        if found is None:
            if self._deadline.has_passed():
                print(f"{name}: stopped at the time limit, after {seconds:.0f} s", flush=True)
                return
            stack = stack_file.read_text()[-6000:] if stack_file.exists() else ""
            found = {"failed": f"it crashed or hung, after {seconds:.0f} s", "stack": stack}
        with self._writing, self._path.open("a") as file:
            print(json.dumps({"name": name, "seconds": round(seconds, 1), **found}, default=str), file=file)


def read(path):
    """The results in a file, by the name of their case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {found["name"]: found for found in map(json.loads, lines)}


def misses_target(found):
    """Whether a case is slower than its family may be."""
    return found["ratio"] > FAMILY_TARGETS.get(found["name"].partition("_")[0], TARGET)


def notes(found):
    """What is unusual about a case that was timed, and where a slow one spends its time."""
    parts = []
    if found["wrong"]:
        parts.append("WRONG")
    if not found["eager_replayed"]:
        parts.append("eager is not replayed")
    if found.get("not_replayed"):
        parts.append("not replayed")
    if found["ratio"] > sweep_worker.EXPLAINED_RATIO:
        parts += [f"{kernel[:32]} {time_us:.0f}" for kernel, time_us in list(found.get("kernel_us", {}).items())[:3]]
        parts += [node for node in found["nodes"] if node != "Reshape"][:4]
    return ", ".join(parts)


def summary(results, names):
    """A table of these cases, the slowest against eager first, and then the failures and the totals."""
    done = [results[name] for name in names if name in results]
    timed = sorted((found for found in done if "ratio" in found), key=lambda found: -found["ratio"])
    rows = [
        [f["name"], f["ratio"], round(f["us"]), round(f["eager_us"]), f"{f['error']:.0e}", f["compile_s"], notes(f)]
        for f in timed
    ]
    lines = [table(["Case", "Over eager", "µs", "Eager's µs", "Error", "Compile, s", "Notes"], rows), ""]
    lines += [f"{found['name']} failed: {found['failed'][:160]}" for found in done if "failed" in found]
    if timed:
        ratios = [found["us"] / found["eager_us"] for found in timed]
        lines.append(f"Geometric mean over eager: {statistics.geometric_mean(ratios):.2f}")
    lines.append(f"Over their target: {', '.join(found['name'] for found in timed if misses_target(found)) or 'none'}")
    lines.append(f"Wrong: {', '.join(found['name'] for found in timed if found['wrong']) or 'none'}")
    lines.append(f"Of {len(names)} cases, {len(timed)} were timed and {len(names) - len(done)} were not reached.")
    return "\n".join(lines)


def run_sweep(patterns, out, deadline, *, resume=False, **options):
    """Run the cases that match, and print their table. `options` are those of `Sweep`."""
    names, path = matching(patterns), out / "sweep.jsonl"
    out.mkdir(parents=True, exist_ok=True)
    if not resume:
        path.unlink(missing_ok=True)
    done = read(path)
    try:
        Sweep(path, deadline, **options).run([name for name in names if name not in done])
    finally:
        print(summary(read(path), names), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="parts of the names of the cases to run")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench")
    parser.add_argument("--seconds", type=float, help="stop after this long, and keep the results so far")
    parser.add_argument("--case-seconds", type=float, default=CASE_SECONDS, help="give a case up after this long")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    parser.add_argument("--source", action="store_true", help="keep the source of the generated kernels")
    parser.add_argument("--resume", action="store_true", help="skip the cases that sweep.jsonl already has")
    parser.add_argument("--list", action="store_true", help="only print the names of the cases")
    options = parser.parse_args()
    if options.list:
        print("\n".join(sorted(matching(options.patterns))))
        return
    if not torch.cuda.is_available():
        sys.exit("The sweep needs an NVIDIA GPU.")
    run_sweep(
        options.patterns,
        options.out,
        Deadline.after(options.seconds),
        resume=options.resume,
        workers=options.workers,
        case_seconds=options.case_seconds,
        keep_source=options.source,
    )


if __name__ == "__main__":
    main()
