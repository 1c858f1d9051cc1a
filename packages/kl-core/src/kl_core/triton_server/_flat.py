"""A bundle as a server sees it: each method takes a tuple of arrays, and gives arrays by name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kl_core._spec.manifest import Manifest
from kl_core._spec.tree import Plain, Tree
from kl_core._store.bundle import Bundle
from kl_core.triton_server._config import Port


@dataclass(frozen=True)
class Endpoint:
    """A method's ports. Its `outputs` are what it returns, and then the inputs that it updates.

    Arguments that are not tensors have no port. They are fixed at the values in `constants`.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: dict[str, Plain]


def flatten(bundle: Bundle) -> tuple[Bundle, dict[str, Endpoint]]:
    """The same files under flat signatures, and each method's endpoint."""
    graphs = list(bundle.manifest.graphs)
    endpoints = {}
    for method in bundle.manifest.methods:
        numbers = [number for number, graph in enumerate(graphs) if graph.method == method]
        prefix = f"{method}." if len(bundle.manifest.methods) > 1 else ""
        flat, endpoints[method] = _flatten_method([graphs[number] for number in numbers], prefix)
        for number, graph in zip(numbers, flat, strict=True):
            graphs[number] = graph
    return replace(bundle, manifest=replace(graphs[0], more_graphs=tuple(graphs[1:]))), endpoints


def _flatten_method(graphs: list[Manifest], prefix: str) -> tuple[list[Manifest], Endpoint]:
    """One method's graphs with flat signatures, and its endpoint. Each port's name starts with `prefix`."""
    given = graphs[0].signature.inputs
    written = sorted({at for graph in graphs for at in graph.signature.written_inputs if at < len(given)})
    updated = [(f"{given[at].name} updated", Tree("input", at)) for at in written]
    inputs: dict[str, Port] = {}
    outputs: dict[str, Port] = {}
    names = {f"input {info.name}": prefix + info.name for info in given}
    flat = []
    for graph in graphs:
        signature = graph.signature
        if graph.is_entry:
            for first, info in zip(given, signature.inputs, strict=True):
                _merge(inputs, replace(Port.of(info), name=prefix + first.name))
            arguments = Tree("tuple", children=tuple(Tree("tensor", at) for at in range(len(given))))
            # A request has only values: no layout, and no two tensors that are one.
            signature = replace(signature, args=arguments, kwargs=Tree("dict"), parameters=None, assumptions=())
        is_last_stage = graph.stage is None or not graph.stage.reads
        if is_last_stage:
            returned = signature.returns if graph.stage is None else signature.returns.children[0]
            leaves = {_name(label, prefix, names): leaf for label, leaf in (*_leaves(returned, "output"), *updated)}
            for name, leaf in leaves.items():
                tensors = signature.results if leaf.kind == "tensor" else signature.inputs
                _merge(outputs, replace(Port.of(tensors[leaf.positions(leaf.kind)[0]]), name=name))
            returns = Tree("dict", children=tuple(leaves.values()), keys=tuple(leaves))
            if graph.stage is not None:
                returns = replace(signature.returns, children=(returns, *signature.returns.children[1:]))
            signature = replace(signature, returns=returns)
        flat.append(replace(graph, signature=signature))
    return flat, Endpoint(tuple(inputs.values()), tuple(outputs.values()), graphs[0].signature.constants)


def _leaves(tree: Tree, label: str) -> Iterator[tuple[str, Tree]]:
    if tree.kind in ("tensor", "input"):
        yield label, tree
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from _leaves(child, f"{label}[{key!r}]")


def _name(label: str, prefix: str, names: dict[str, str]) -> str:
    """A port's name for a label, formed as in the graph: `output['y']` becomes `output_y`.

    `names` has the names that were given so far, by their labels, and the new one is added to it.
    """
    if label not in names:
        name = prefix + re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")
        while name in names.values():
            name += "_"
        names[label] = name
    return names[label]


def _merge(ports: dict[str, Port], port: Port) -> None:
    """Add one graph's `port` to those of its method.

    A size that differs between two graphs becomes -1, which means that it varies. So does a size of 0, since the server
    takes no fixed size of 0.
    """
    known = ports.get(port.name, port)
    if len(known.dims) == len(port.dims):
        dims = tuple(one if one == other != 0 else -1 for one, other in zip(known.dims, port.dims, strict=True))
        ports[port.name] = replace(known, dims=dims)
