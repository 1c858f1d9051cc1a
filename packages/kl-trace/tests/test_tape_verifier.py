"""The verifier finds each kind of fault in a tape, accepts what only looks like one, and runs after each pass."""

from dataclasses import replace

import pytest
import torch

from kl_core import Expr
from kl_trace._ir.call import Descriptor, KernelCall, Pointer
from kl_trace._ir.tape import KernelLaunch, Operation, Ref, Storage, Tape, Write
from kl_trace._ir.verifier import MalformedTape, verify_tape
from kl_trace._passes import order
from tracing import Recording, write

aten = torch.ops.aten

# Storages 0 to 3 are an input, a weight, a sum and a kernel's output.
X, WEIGHT, SUM, OUT = (Ref(storage, torch.float32, (4,), (1,), 0) for storage in range(4))
ADD = Operation(aten.add.Tensor, (X, WEIGHT), {}, (SUM,), "model.py:1")
STORAGES = [
    Storage("input", torch.float32, (4,)),
    Storage("constant", torch.float32, (4,), data=torch.ones(4)),
    Storage("computed", torch.float32, (4,)),
    Storage("empty", torch.float32, (4,)),
]


def pointer(buffer):
    return Pointer(buffer, Expr.of(0), "float32", torch.float32)


def launch(target=None, **changes):
    call = KernelCall(None, {"source": pointer(0), "target": target or pointer(1)}, {}, (Expr.of(1),) * 3)
    return replace(KernelLaunch(call, (2, 3), "model.py:2", id=0, written=frozenset({1})), **changes)


def tape(**changes):
    return replace(Tape(STORAGES, [ADD, launch(), Write(X, OUT, "model.py:3")], results=[OUT]), **changes)


FAULTS = [
    (tape(results=[replace(X, storage=4)]), "results, the storage %4 does not exist"),
    (tape(results=[replace(X, storage=-1)]), "%-1 does not exist"),
    (tape(events=[ADD, launch(storages=(2, 9))]), "%9 does not exist"),
    (tape(events=[Write(replace(X, storage=9), X, "here")]), "%9 does not exist"),
    (tape(storages=[replace(storage, data=None) for storage in STORAGES]), "constant %1 has no data"),
    (tape(storages=[replace(storage, data=torch.ones(4)) for storage in STORAGES]), "%0 has data"),
    (tape(shared=(0,)), "shared state %0 is no constant"),
    (tape(handed=(2,)), "%2 is handed to the stage, but is no input"),
    (tape(events=[launch(), ADD]), r"event 0 \(from model.py:2\), %2 is read before"),
    (tape(events=[Write(X, SUM, "here"), ADD]), "%2 is read before"),
    (tape(events=[replace(ADD, args=(X, SUM), outputs=(OUT,))]), "%2 is read before"),
    (tape(events=[], results=[SUM]), "%2 is read before"),
    (tape(events=[ADD, ADD]), "event 1 .* output %2 of aten.add.Tensor is not a new storage"),
    (tape(events=[replace(ADD, args=(X, X), outputs=(WEIGHT,))]), "output %1 .* not a new storage"),
    (tape(events=[replace(ADD, args=(X, OUT), outputs=(OUT,))]), "output %3 .* not a new storage"),
    (tape(events=[replace(ADD, outputs=(SUM, SUM))]), "output %2 .* not a new storage"),
    (tape(events=[replace(ADD, op=aten.add_.Tensor)]), "changes an argument"),
    (tape(events=[replace(ADD, args=(X, torch.ones(4)))]), "takes a real tensor"),
    (tape(events=[replace(ADD, outputs=(replace(SUM, sizes=(2, 2)),))]), "one stride for each size"),
    (tape(results=[replace(X, offset=1)]), "outside its storage"),
    (tape(results=[replace(X, strides=(2,))]), "outside its storage"),
    (tape(results=[replace(X, dtype=torch.int64)]), "outside its storage"),
    (tape(results=[replace(X, offset=-1)]), "outside its storage"),
    (tape(events=[ADD, launch(), launch()]), "id 0 belongs to an earlier launch"),
    (tape(events=[ADD, launch(written=frozenset({2}))]), "writes its storage number 2"),
    (tape(events=[ADD, launch(pointer(2))]), "pointer leads to storage number 2"),
    (tape(events=[ADD, launch(Descriptor(pointer(2), (), (), {}, None))]), "pointer leads to storage number 2"),
]


@pytest.mark.parametrize(("faulty", "message"), FAULTS)
def test_a_planted_fault_is_found(faulty, message):
    verify_tape(tape(), "a test")
    with pytest.raises(MalformedTape, match=message):
        verify_tape(faulty, "a test")


def test_only_the_named_operators_may_work_in_place():
    in_place = tape(events=[replace(ADD, outputs=(X,))])
    verify_tape(in_place, "a test", lambda event: event.op is aten.add.Tensor)
    with pytest.raises(MalformedTape, match="not a new storage"):
        verify_tape(in_place, "a test", lambda event: event.op is aten.mul.Tensor)


def test_odd_tensors_are_no_fault(tmp_path):
    def forward(x, places):
        x.index_copy_(0, places, x[:2].sin())
        unwritten = torch.empty(3)
        nothing = x[4:].exp()
        pairs = torch.view_as_real(torch.view_as_complex(x) * 1j)
        bits = (x.view(torch.int32) + 1, x.to(torch.float8_e5m2).view(torch.uint8))
        return unwritten, nothing, torch.cat([nothing, x]), pairs, *bits, x.long().cumsum(0).flip(1).sum(0)

    assert write(forward, [torch.randn(4, 2), torch.tensor([3, 0])], tmp_path, optimize=True).generated


def test_the_pass_that_breaks_a_tape_is_named_only_when_sanitizing(monkeypatch):
    def drop_first_event(tape):
        return replace(tape, events=tape.events[1:])

    traced = Recording(lambda x: x.sin().cos(), [torch.randn(3)]).tape
    monkeypatch.setattr(order, "remove_repeats", drop_first_event)
    monkeypatch.setenv("KERNEL_LENS_SANITIZE", "1")
    with pytest.raises(MalformedTape, match="after drop_first_event is malformed"):
        order.run_passes(traced, lambda tape: tape, None)
    monkeypatch.setenv("KERNEL_LENS_SANITIZE", "0")
    assert len(order.run_passes(traced, lambda tape: tape, None).events) == 1
