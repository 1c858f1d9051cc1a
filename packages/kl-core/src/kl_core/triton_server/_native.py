"""Models for the server's own backends, such as that for ONNX Runtime, which run one graph with no Python."""

from __future__ import annotations

from pathlib import Path

from kl_core._backend.registry import get_backend
from kl_core._backend.server_model import THROUGH_PYTHON, ExportsToServer, config_string
from kl_core._errors import BackendError, UsageError
from kl_core._log import logger
from kl_core._spec.manifest import RANDOM_STATE, Manifest
from kl_core._spec.signature import Signature, TensorInfo
from kl_core._store.bundle import Bundle, state_file
from kl_core._store.export import copy_files
from kl_core.triton_server import _config as config
from kl_core.triton_server._config import Port
from kl_core.triton_server._options import ServerOptions
from kl_core.triton_server._runtimes import WITHOUT_PACKAGE


def native_backends(manifest: Manifest, backend: str | None) -> dict[str, ExportsToServer]:
    """The backends that get a model on the server, by name. It refuses a bundle that one graph cannot stand for."""
    name = manifest.name
    asked = list(manifest.backends) if backend is None else [backend]
    wanted: dict[str, ExportsToServer] = {}
    for each in asked:
        exporter = WITHOUT_PACKAGE.get(each)
        try:
            if isinstance(found := get_backend(each), ExportsToServer):
                exporter = found
        except BackendError as error:
            if exporter is None:
                if backend is not None:
                    raise
                text = "The server gets no model of %r for the backend %r, which is not installed or does not load. %s"
                logger.warning(text, name, each, error.cause)
        if exporter is not None:
            wanted[each] = exporter
    if not wanted:
        raise BackendError(
            f"Triton Inference Server runs none of the backends {asked}.",
            f'Compile {name!r} for one that it runs, such as "onnx", or {THROUGH_PYTHON}.',
        )
    if len(methods := manifest.methods) > 1:
        raise UsageError(
            f"A model of Triton Inference Server is one graph, and {name!r} has the methods {methods}.",
            f"Compile each method as a model of its own, or {THROUGH_PYTHON}.",
        )
    if (stage := manifest.stage) is not None:
        where = f", first at {stage.reads[0].origin}." if stage.reads else "."
        raise UsageError(
            f"A model of Triton Inference Server is one graph, and {name!r} is several, since it reads values on the "
            f"host{where}",
            f"Compute with the tensor and size its results by an upper bound, or {THROUGH_PYTHON}.",
        )
    if len(manifest.portable_graphs) > 1:
        needs = " and ".join(str(condition.holds) for condition in manifest.signature.domain.conditions)
        logger.warning(
            "%r has several graphs, and the server gets only the example's, which needs %s. To serve all sizes, %s.",
            name,
            needs,
            THROUGH_PYTHON,
        )
    elif manifest.more_graphs:
        logger.warning(
            "The server gets the graph of %r that serves every GPU and size, and not its faster graphs for some of "
            "them. To use those, %s.",
            name,
            THROUGH_PYTHON,
        )
    return wanted


def native_interface(signature: Signature, options: ServerOptions) -> list[str]:
    """The lines of the config that all backends share: inputs, outputs and scheduling.

    Without sequences, the model's state is among the inputs and the outputs. The state of the random numbers is among
    them with sequences too, since the server would start each sequence from the same seed.
    """
    inputs = [_port("input", tensor) for tensor in signature.graph_inputs]
    outputs = [_port("output", tensor) for tensor in signature.graph_outputs]
    lines = config.batching(options)
    if options.max_sequences:
        updates = _state_updates(signature)
        numbered = enumerate(inputs[len(signature.inputs) :])
        states = [_state(index, port, updates[port.name]) for index, port in numbered if port.name in updates]
        lines += config.sequences(options.max_sequences, options.max_idle_s, states)
        inputs = [port for port in inputs if port.name not in updates]
        # The ONNX Runtime backend fails on a scalar state that is not among the outputs too.
        outputs = [port for port in outputs if port.name not in updates.values() or not port.dims]
    for role, ports in (("input", inputs), ("output", outputs)):
        if not ports:
            raise UsageError(
                f"The server's own backends need an {role}, and this model has none for its clients.",
                f"Give it one, or {THROUGH_PYTHON}.",
            )
        lines += [config.declaration(role, port, batched=options.max_batch_size > 0) for port in ports]
    return [*lines, "instance_group { kind: KIND_GPU }"]


def write_native(bundle: Bundle, name: str, backend: ExportsToServer, folder: Path, served_from: Path) -> list[str]:
    """Fill `folder`, which the server will see at `served_from`. Gives the backend's lines of the config."""
    places = {library: Path(library).name for library in bundle.built(name).libraries}
    # The server warns of any other folder that is not a version.
    for at, state in enumerate(bundle.manifest.signature.states):
        if state.label == RANDOM_STATE:  # Clients that started from one file would all draw the same numbers.
            continue
        place = f"initial_state/{at}.bin"
        if state_file(at) in bundle.manifest.files:
            places[state_file(at)] = place
        else:
            _write_zeros(folder / place, state.nbytes)
    model = backend.server_model(bundle, served_from)
    copy_files(bundle, {**places, **model.files}, folder)
    return list(model.config)


def _write_zeros(path: Path, size: int) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def _port(role: str, tensor: TensorInfo) -> Port:
    port = Port.of(tensor)
    if tensor.dtype not in config.TYPES:
        raise BackendError(
            f"Triton Inference Server has no type for the {role} {tensor.label!r}, which is {tensor.dtype}.",
            f"Pass it as uint8 and view it as that type inside the model, or {THROUGH_PYTHON}.",
        )
    if 0 in port.dims:
        raise BackendError(
            f"Triton Inference Server takes no fixed size of 0, which the {role} {tensor.label!r} has.",
            f"Leave that tensor out of the model's inputs and outputs, or {THROUGH_PYTHON}.",
        )
    return port


def _state_updates(signature: Signature) -> dict[str, str]:
    """For each state that the server keeps, the name of its output by that of its input."""
    kept = [state for state in signature.states if state.label != RANDOM_STATE]
    names = {signature.graph_inputs[update.target].name: update.name for update in signature.updates}
    for state in kept:
        if state.name not in names:
            raise UsageError(
                "The server can keep only a state that each call updates, and this graph leaves "
                f"{state.label!r} as it is.",
                f"Leave max_sequences out, or {THROUGH_PYTHON}.",
            )
    # The server ignores the pairs in its config: it sorts the inputs' names and the outputs', and pairs them up.
    by_input = sorted(kept, key=lambda state: state.name)
    by_output = sorted(kept, key=lambda state: names[state.name])
    for one, other in zip(by_input, by_output, strict=True):
        if one != other:
            raise UsageError(
                f"The server would mix up the states {one.label!r} and {other.label!r}, since it pairs each with its "
                "new value by the order of their names.",
                f"Rename them so that neither name starts with the other, or {THROUGH_PYTHON}.",
            )
    return {state.name: names[state.name] for state in kept}


def _state(index: int, port: Port, output: str) -> str:
    form = config.type_and_dims(port)
    first = f'initial_state {{ name: {config_string(port.name)} {form} data_file: "{index}.bin" }}'
    return f"state {{ input_name: {config_string(port.name)} output_name: {config_string(output)} {form} {first} }}"
