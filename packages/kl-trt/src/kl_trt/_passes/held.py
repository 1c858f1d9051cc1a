"""Takes the tensors that a run updates out of the engine, so that launches write the caller's own memory.

TensorRT promises neither that a plugin gets the address that was bound, nor that an input and an output may share one.
So the host holds such a tensor, and tells the plugins its address before each run. In the graph, each version of it is
a small stand-in, which has the dynamic sizes and puts the launches in order. Nothing reads a stand-in's contents.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import onnx_ir as ir

from kl_core import KernelSpec, Signature
from kl_trt._passes.carry import Forms, reads_shared_axes, set_form
from kl_trt._passes.edit import operand
from kl_trt._passes.plugins import PluginNodes, standard_users
from kl_trt._shapes.forms import stand_in


@dataclass
class Held:
    """The tensors that the host holds, each known by its position among the graph's inputs.

    `targets` has that position for each stand-in, and `writes` the number of launches that write each tensor.
    """

    targets: dict[ir.Value, int] = field(default_factory=dict)
    writes: dict[int, int] = field(default_factory=dict)


def hold_updates(graph: ir.Graph, plugins: PluginNodes, forms: Forms, signature: Signature) -> Held:
    """Put stand-ins in the place of the updates that are `in_place`: of all, or of none if one cannot be held."""
    launches = {node: plugin.work for node, plugin in plugins.items() if isinstance(plugin.work, KernelSpec)}
    launches = {node: spec for node, spec in launches.items() if node.graph is graph}
    held = Held()
    for update, new in zip(signature.updates, graph.outputs[len(signature.results) :], strict=True):
        if not update.in_place:
            continue
        versions = _versions(graph.inputs[update.target], new, launches)
        is_given_out = [value for value in graph.outputs if value in versions] != [new]
        if is_given_out or any(value in held.targets for value in versions) or not _may_hold(versions, launches, forms):
            return Held()
        held.targets |= dict.fromkeys(versions, update.target)
        held.writes[update.target] = len(versions) - 1
    stand_ins = {target: stand_in(forms[graph.inputs[target]]) for target in held.writes}
    for value, target in held.targets.items():
        forms[value] = stand_ins[target]
        set_form(value, stand_ins[target])
    return held


_Launches = dict[ir.Node, KernelSpec]


def _starts_as(value: ir.Value, launches: _Launches) -> int | None:
    """The position of the input that a launch changes into this value, if there is one."""
    node = value.producer()
    return launches[node].outputs[list(node.outputs).index(value)].reads if node in launches else None


def _versions(old: ir.Value, new: ir.Value, launches: _Launches) -> list[ir.Value]:
    """The values that lie in the tensor's memory in turn, from `old` to `new`."""
    versions = [new]
    while (position := _starts_as(versions[0], launches)) is not None:
        node = versions[0].producer()
        assert node is not None
        versions.insert(0, operand(node, position))
    return versions if versions[0] is old else [old, new]


def _may_hold(versions: list[ir.Value], launches: _Launches, forms: Forms) -> bool:
    """Whether only launches touch the contents, and each version's readers are done before the next is written."""
    if len(versions) < 2 or any(value.producer() not in launches for value in versions[1:]):
        return False
    small = stand_in(forms[versions[0]])
    for value in versions:
        if any(node.domain and node not in launches for node in value.consumers()):
            return False
        if not all(reads_shared_axes(node, forms[value], small) for node in standard_users(value)):
            return False
    for before, after in itertools.pairwise(versions):
        writer = after.producer()
        assert writer is not None
        own_use = (writer, _starts_as(after, launches))
        others = [(node, position) for node, position in before.uses() if node.domain and (node, position) != own_use]
        readers = {node for node, position in others if not _only_carries_sizes(launches[node], position)}
        if readers and not readers <= _earlier_plugins(writer):
            return False
    return True


def _only_carries_sizes(spec: KernelSpec, position: int) -> bool:
    """Whether a launch neither points into this input nor copies it."""
    at = spec.buffers.index(spec.inputs[position])
    is_pointed_into = any(param.buffer == at for variant in spec.variants for param in variant.params)
    return spec.buffers[at].writes is None and not is_pointed_into


def _earlier_plugins(node: ir.Node) -> set[ir.Node]:
    """The plugins that lead to `node` through plugins alone. TensorRT may simplify a path through its own layers."""
    found: set[ir.Node] = set()
    queue = [node]
    while queue:
        fresh = {earlier for earlier in queue.pop().predecessors() if earlier.domain} - found
        found |= fresh
        queue += fresh
    return found
