"""Puts the graph, the kernel specs and the signature of a traced model into a bundle's folder."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch

from kl_core import (
    GRAPH,
    MEMORY_GRAPH,
    RANDOM_STATE,
    Buffer,
    Domain,
    KernelSpec,
    Launch,
    Signature,
    SizeSource,
    TensorInfo,
    TraceError,
    Update,
    graph_folder,
    state_file,
    tensor_bytes,
)
from kl_trace._capture.tracer import Tracer
from kl_trace._example.example import dtype_name
from kl_trace._explore.assumptions import assumptions_of
from kl_trace._explore.coverage import Coverage
from kl_trace._ir.call import Pointer
from kl_trace._kernels.launch_group import LaunchGroup
from kl_trace._kernels.pdl import overlap_is_on
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.finish import choose_outputs, may_share
from kl_trace._onnx.graph import is_launch, traced
from kl_trace._onnx.lower import Lowered, Operand, dims_of, lower
from kl_trace._onnx.onnx_file import finish_graph, write_graph
from kl_trace._onnx.placement import require_gpu_nodes
from kl_trace._onnx.schemas import require_defined_types
from kl_trace._onnx.users_order import take_users_order
from kl_trace._onnx.weights.provenance import Provenance
from kl_trace._onnx.weights.weights_file import WeightsFile
from kl_trace._pipeline.interface import Interface
from kl_trace._verify.example_memory import require_dense_inputs_suffice


@dataclass(frozen=True)
class Assembled:
    """What `assemble` wrote, as the manifest needs it.

    `launches` maps the id of each launch in the graph to its record and its spec.
    """

    signature: Signature
    launches: dict[int, tuple[Launch, KernelSpec]]
    state_tensors: list[torch.Tensor]
    index_checks: tuple[str, ...]


@dataclass(frozen=True)
class Destination:
    """The folder and the weights file of graph number `number`, in the bundle at `root`."""

    root: Path
    number: int
    weights: WeightsFile

    @property
    def folder(self) -> Path:
        return self.root / graph_folder(self.number)


def assemble(
    tracer: Tracer,
    coverage: Coverage,
    interface: Interface,
    groups: Mapping[int, LaunchGroup],
    place: Destination,
    *,
    gpu_only: bool,
) -> Assembled:
    """Lower a tape to a graph, and write that with its kernels and its states to `place`.

    `groups` are by the launches' ids. With `gpu_only`, a node that would run on the CPU is refused before
    anything is written.
    """
    path = coverage.example_path
    declaration = interface.declaration
    tape = interface.tape
    if tracer.earlier is None:
        require_dense_inputs_suffice(tracer, path)
    provenance = place.weights.provenance
    provenance.require_followed(tape)
    _fix_what_the_trace_read(coverage, provenance)
    g: Builder = Builder(tracer.symbols, lambda test: coverage.holds(test, g.origin), provenance)
    with place.weights.following():
        lowered = lower(g, tape, declaration)
        outputs = choose_outputs(g, lowered)
    if not outputs:
        raise TraceError("The model returns no new tensor and changes none.", "Return what it computes.")
    require_defined_types(g.graph)
    if gpu_only:
        require_gpu_nodes(g)
    domain = Domain(declaration.symbols, tuple(coverage.conditions))
    names = _Names()
    storages = [tape.storages[storage] for storage in lowered.inputs]
    first_state = len(tracer.example.tensors) + len(tape.handed)
    first_update = len(lowered.results)
    inputs = []
    for at, (one, value) in enumerate(zip(storages, lowered.inputs.values(), strict=True)):
        if at < len(declaration.shapes):
            shape, order = declaration.exprs(at), declaration.orders[at]
        else:
            shape, order = dims_of(g, value), ()
        inputs.append(TensorInfo(names(one.label), one.label, dtype_name(one.dtype), shape, order))
    results = [
        TensorInfo(names(label), label, dtype_name(ref.dtype), tuple(map(g.expr, ref.sizes)))
        for label, ref in zip(interface.labels, tape.results, strict=True)
    ]
    updates = []
    for storage, new in zip(lowered.updates, outputs[first_update:], strict=True):
        target = list(lowered.inputs).index(storage)
        shares = may_share(lowered, outputs, lowered.inputs[storage], new)
        updates.append(Update(names(f"{inputs[target].name}_updated"), target, shares))
    signature = Signature(
        tuple(inputs[:first_state]),
        tuple(results),
        interface.args,
        interface.kwargs,
        interface.returns,
        declaration.example,
        tuple(inputs[first_state:]),
        tuple(updates),
        domain,
        declaration.sources,
        parameters=interface.parameters,
        assumptions=assumptions_of(tracer.assumed, tracer.example) if tracer.earlier is None else (),
    )
    files: dict[str, bytes] = {}
    launches = _finish_launches(tracer, g, lowered, groups, signature.in_memory_order(), files)
    place.folder.mkdir(parents=True, exist_ok=True)
    finish_graph(
        g,
        {value: info.name for value, info in zip(lowered.inputs.values(), inputs, strict=True)},
        {value: info.name for value, info in zip(outputs, signature.graph_outputs, strict=True)},
        place.weights,
        {(one.data.data_ptr(), one.data.nbytes): one.label for one in path.tape.storages if one.data is not None},
    )
    if any(declaration.orders):
        write_graph(g.graph, place.folder / MEMORY_GRAPH)
        take_users_order(g.graph, signature)
    write_graph(g.graph, place.folder / GRAPH)
    states = [storage.data for storage in storages if storage.data is not None]
    if place.number == 0:  # All graphs share the states.
        files |= _state_files(signature, states)
        provenance.named.note_states(states)
    for name, data in files.items():
        (place.root / name).parent.mkdir(exist_ok=True)
        (place.root / name).write_bytes(data)
    return Assembled(signature, launches, states, tape.index_checks)


def _fix_what_the_trace_read(coverage: Coverage, provenance: Provenance) -> None:
    """The graph follows from the values that `forward` read on the host, so the weights behind those cannot change."""
    for path in coverage.paths:
        read = (path.tape.storages[at].data for at in path.frozen if at < len(path.tape.storages))
        roots = provenance.roots(data for data in read if data is not None)
        provenance.named.fix(roots, "the model's code reads its value on the host, and the graph follows from that")


def _state_files(signature: Signature, states: Sequence[torch.Tensor]) -> dict[str, bytes]:
    """The first value of each state, by its path in the bundle. A module's state that is all zero bytes has no file."""
    files = {}
    for index, (info, data) in enumerate(zip(signature.states, states, strict=True)):
        if info.label == RANDOM_STATE or (data.numel() and data.reshape(-1).view(torch.uint8).any()):
            files[state_file(index)] = tensor_bytes(data).tobytes()
    return files


class _Names:
    """Distinct identifiers for the graph's inputs and outputs. Names inside the graph all have a dot."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def __call__(self, label: str) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_") or "tensor"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _finish_launches(
    tracer: Tracer,
    g: Builder,
    lowered: Lowered,
    groups: Mapping[int, LaunchGroup],
    signature: Signature,
    files: dict[str, bytes],
) -> dict[int, tuple[Launch, KernelSpec]]:
    """Give each launch's node its spec, and the operands and the scratch that the spec adds."""
    live = {node: lowered.launches[node] for node in g.graph if is_launch(node)}
    if overlap_is_on():
        overlapping = (groups[live[node][0].id] for node in _back_to_back(g.graph))
        tracer.compiler.prepare_overlap(binding for group in overlapping for _, binding in group.members)
    launches = {}
    specs = {}
    for node, (event, operands) in live.items():
        group = groups[event.id]
        buffers = _buffers(g, node, operands, group)
        sources = [_source(node, buffers, source, signature, lowered) for source in signature.sources]
        key = (id(group), tuple(buffers))
        if key not in specs:
            specs[key] = group.spec(tracer.compiler, buffers, signature.domain, sources, files)
        spec = specs[key]
        node.op_type = spec.op_type
        node.name = f"{spec.op_type.rpartition('_')[0]}.launch{event.id}"
        if spec.scratch is not None:
            node.resize_outputs(len(node.outputs) + 1)
            node.outputs[-1].dtype = ir.DataType.UINT8
        launches[event.id] = (Launch(node.name, spec.op_type, event.origin, lines=event.lines, number=event.id), spec)
    return dict(sorted(launches.items()))


def _back_to_back(graph: ir.Graph) -> set[ir.Node]:
    """The launches with another right before or after them. Overlap with a library's kernel gains nothing."""
    working = [node for node in graph if node.op_type != "Reshape" and not _is_size(node)]
    return {node for pair in itertools.pairwise(working) if all(map(is_launch, pair)) for node in pair}


def _is_size(node: ir.Node) -> bool:
    are_vectors = (value.torch_dtype == torch.int64 and len(value.sizes or ()) <= 1 for value in traced(node.outputs))
    return not is_launch(node) and all(are_vectors)


def _buffers(g: Builder, node: ir.Node, operands: Sequence[Operand], group: LaunchGroup) -> list[Buffer]:
    """A launch's operands as its spec describes them. Each is named after the first parameter that points into it."""
    names: dict[int | None, str] = {}
    for leaf in (leaf for _, binding in group.members for leaf in binding.leaves):
        if isinstance(pointer := getattr(leaf.value, "base", leaf.value), Pointer):
            names.setdefault(pointer.buffer, leaf.name)
    buffers = []
    reads = 0
    for at, operand in enumerate(operands):
        value = operand.before or operand.after
        assert value is not None
        writes = None if operand.after is None else node.outputs.index(operand.after)
        position = None if operand.before is None else reads
        buffers.append(
            Buffer(names.get(at, "unused"), dtype_name(value.torch_dtype), dims_of(g, value), position, writes)
        )
        if operand.before is not None:
            reads += 1
    return buffers


def _source(
    node: ir.Node, buffers: list[Buffer], source: SizeSource, signature: Signature, lowered: Lowered
) -> SizeSource:
    """Where the launch reads a size. If no operand has it, the input that does becomes one."""
    carrier = signature.inputs[source.tensor]
    for at, buffer in enumerate(buffers):
        if buffer.reads is not None and (dim := carrier.shape[source.axis]) in buffer.shape:
            return SizeSource(source.symbol, at, buffer.shape.index(dim), source.scale, source.offset)
    buffers.append(Buffer(carrier.label, carrier.dtype, carrier.shape, len(node.inputs), None))
    node.resize_inputs(len(node.inputs) + 1)
    node.replace_input_with(len(node.inputs) - 1, list(lowered.inputs.values())[source.tensor])
    return SizeSource(source.symbol, len(buffers) - 1, source.axis, source.scale, source.offset)
