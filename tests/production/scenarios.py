"""Real compiles that go wrong: python -m production.scenarios NAME

They fork, so that torch is imported once. That needs a process with no threads and no CUDA context.
"""

import functools
import random
import sys

import pytest
import torch

import faults
import kernel_lens as kl
from kl_core import cache_dir, staging
from production.models import Scaled, factor_of


def build(factor):
    return Scaled(float(factor)).compile("model", "reference")


def served():
    with kl.load("model") as model:
        return factor_of(model)


def count_steps(work):
    note = cache_dir().with_name("steps")

    def counted():
        steps = []
        faults.on_each_step(cache_dir(), steps.append)
        work()
        note.write_text(str(len(steps)))

    assert faults.fork(counted)() == 0
    return int(note.read_text())


def kills():
    build(1).close()
    steps = count_steps(lambda: build(2))
    rng, current, published = random.Random(0), 2, 0
    # One point in each twentieth of the compile, and its last step, which comes after it has published.
    points = [*(rng.randrange(steps * part // 20, steps * (part + 1) // 20) for part in range(20)), steps - 1]
    for factor, step in enumerate(points, 3):
        assert faults.killed_at(step, cache_dir(), functools.partial(build, factor)), f"{step} of {steps}"
        previous, current = current, served()
        assert current in (previous, factor), f"killed at step {step} of {steps}"
        published += current == factor
        with staging():  # Clearing up after the kill would add steps to the next compile.
            pass
    assert 0 < published < 20
    assert factor_of(build(100)) == served() == 100
    assert not list((cache_dir() / "staging").iterdir())
    assert len(list(cache_dir().glob("models/*/*/"))) == 1


def kills_of_two_methods():
    def compile_methods(factor):
        layers = torch.nn.ModuleDict({name: torch.nn.Threshold(5, factor) for name in ("first", "second")})
        methods = {name: kl.Method((torch.ones(1),)) for name in layers}
        kl.compile(layers, methods=methods, name="model", backends="reference").close()

    def factors():
        with kl.load("model") as model:
            return {int(method(torch.ones(1))) for method in model.methods.values()}

    compile_methods(1)
    steps = count_steps(lambda: compile_methods(2))
    for factor, step in enumerate([*range(steps // 7, steps, steps // 7), steps - 1], 3):
        before = factors()
        assert faults.killed_at(step, cache_dir(), functools.partial(compile_methods, factor))
        assert factors() in (before, {factor}), f"killed at step {step} of {steps}"
        with staging():
            pass
    assert factors() == {factor}


def race():
    def compete(factor):
        assert factor_of(build(factor)) == factor
        assert served() in factors

    old = build(9)
    factors = [1, 1, 2, 2, 3, 4, 5, 6]
    assert faults.all_at_once([functools.partial(compete, factor) for factor in factors]) == [0] * 8
    assert served() in factors
    assert factor_of(old) == 9


def full_disk():
    disk = cache_dir().parent
    old = build(1)
    old.export(disk / "deploy")
    faults.leave_free(disk, 0)
    with pytest.raises(kl.KernelLensError, match="disk is full"):
        old.export(disk / "deploy")
    assert factor_of(kl.load(disk / "deploy")) == 1
    errors = []
    for kibibytes in (0, 8, 16, 32, 64, 128, 192, 256, 512, 4096):
        faults.leave_free(disk, kibibytes << 10)
        try:
            build(2)
            break
        except kl.KernelLensError as error:
            errors.append(str(error))
        assert "disk is full" in errors[-1], f"with {kibibytes} KiB free: {errors[-1]}"
        assert served() == 1
    assert len(errors) > 3
    assert served() == 2


if __name__ == "__main__":
    globals()[sys.argv[1]]()
