"""`manifest.json`: the description of a bundle."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from kl_core._errors import BundleError
from kl_core._spec import serde
from kl_core._spec.kernel import Binary, KernelSpec, arch_number
from kl_core._spec.signature import Signature
from kl_core._spec.stage import Stage

FORMAT_VERSION = 3
FORWARD = "forward"
RANDOM_STATE = "torch.random"
"""The state of a model that draws random numbers: the seed, and how many it has drawn, as int64."""
MAX_MANIFEST_BYTES = 64 << 20
BLOCK_BYTES = 64 << 20

_PATH_PART = r"\w[\w.+-]{0,199}"


@dataclass(frozen=True)
class Tuning:
    """What `triton.autotune` chose at `sizes`, for `key`. Latencies are None where nothing was timed.

    `reference_ms` is the latency of the first config, which is what no tuning would give.
    """

    sizes: dict[str, int]
    key: dict[str, str]
    config: dict[str, str]
    latency_ms: float | None = None
    reference_ms: float | None = None


@dataclass(frozen=True)
class Launch:
    """The graph node `node`, of the op `op_type`, which the user's code launches at `origin`.

    `number` is its position among all launches of the module's code. Generated launches are numbered after those.
    For a generated launch, `lines` has all the lines of the user's code whose operators it runs.
    """

    node: str
    op_type: str
    origin: str
    tunings: tuple[Tuning, ...] = ()
    lines: tuple[str, ...] = ()
    number: int = -1

    def __post_init__(self) -> None:
        # Format 1 has the number only at the end of the node's name.
        if self.number < 0 and (found := re.search(r"\.launch(\d{1,9})$", self.node, re.ASCII)):
            object.__setattr__(self, "number", int(found[1]))


@dataclass(frozen=True)
class FileRecord:
    """The size and the checksums of one file of a bundle.

    `crc32` has one entry for each `BLOCK_BYTES` of the file.
    """

    size: int
    sha256: str
    crc32: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.size < 0 or len(self.crc32) != -(-self.size // BLOCK_BYTES):
            raise ValueError(f"a file of {self.size} bytes cannot have {len(self.crc32)} checksums")
        if not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise ValueError("a file's sha256 is not 64 hexadecimal digits")


@dataclass(frozen=True)
class WeightUse:
    """What becomes of a backend's work when a bundle gets new weights. A weight goes by its offset in `weights.bin`.

    - `files`: the backend's files that hold weights, and that it can do without. A bundle with new weights lacks them.
    - `copied`: the weights of which the runtime makes its own copy. New values for those need a new executor.
    - `fixed`: the weights that the backend's other files rely on, and that cannot change.
    """

    files: tuple[str, ...] = ()
    copied: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()


@dataclass(frozen=True)
class BackendRecord:
    """What a backend built. `libraries` are paths in the bundle; `settings` are the backend's own.

    If it has written other files than its libraries, the bundle takes new weights only if `weights` is given.
    """

    libraries: tuple[str, ...] = ()
    settings: dict[str, str] = field(default_factory=dict)
    weights: WeightUse | None = None


@dataclass(frozen=True)
class Manifest:
    """The description of a bundle.

    A manifest describes one graph of the `method`. `more_graphs` has a manifest for each other graph, without `files`.

    - `launches`: the user's launches, in the order of the model's code. `generated` has those of the optimiser.
    - `producer`: the tools and the device that the trace assumed.
    - `matmul_tf32`, `conv_tf32`: PyTorch's settings during the trace.
    - `integers`: for each integer input of the example, by its name in the graph, the least value, the greatest value,
      and whether it was an ascending vector, as offsets are. Generated inputs keep to that.
    - `index_checks`: the text for the error of each check that a generated kernel makes. An entry that ends in a full
      stop or holds `{value}` is a whole sentence. Any other names an index's operator, its line and the axis.
    - `stage`: the graph's place in its method, if the host reads a value before or after it.
    - `archs`: the GPUs that the graph is for. A method's first graphs are for all of the bundle's. The same graphs may
      follow for fewer and newer archs, and those GPUs then run them instead.
    - `specialised`: the graph does what an earlier one does, faster and for only some sizes. A call tries it first.
    """

    name: str
    signature: Signature
    kernels: tuple[KernelSpec, ...]
    launches: tuple[Launch, ...]
    archs: tuple[str, ...]
    matmul_tf32: bool = False
    conv_tf32: bool = False
    producer: dict[str, str] = field(default_factory=dict)
    backends: dict[str, BackendRecord] = field(default_factory=dict)
    files: dict[str, FileRecord] = field(default_factory=dict)
    integers: dict[str, tuple[int, int, bool]] = field(default_factory=dict)
    generated: tuple[Launch, ...] = ()
    index_checks: tuple[str, ...] = ()
    method: str = FORWARD
    more_graphs: tuple[Manifest, ...] = ()
    stage: Stage | None = None
    specialised: bool = False

    def __post_init__(self) -> None:
        for arch in self.archs:
            arch_number(arch)
        libraries = [path for record in self.backends.values() for path in record.libraries]
        for path in (*self.files, *libraries, *self.backends):
            if not re.fullmatch(f"{_PATH_PART}(/{_PATH_PART}){{0,7}}", path, re.ASCII):
                raise ValueError(f"{path!r} is not a plain path inside the bundle")
        for name, (low, high, _) in self.integers.items():
            if low > high:
                raise ValueError(f"the values {low}..{high} of {name!r} are no range")
        if unknown := {launch.op_type for launch in self.all_launches} - {k.op_type for k in self.kernels}:
            raise ValueError(f"the op {unknown.pop()!r} has no kernel spec")
        self._check_graphs()

    def _check_graphs(self) -> None:
        def states(graph: Manifest) -> list[tuple[str, int]]:
            """The label of each state, and its size in bytes."""
            return [(info.label, info.nbytes) for info in graph.signature.states]

        for graph in self.more_graphs:
            if graph.more_graphs or graph.files:
                raise ValueError("only the first graph lists files and other graphs")
            if states(graph) != states(self) or graph.backends.keys() != self.backends.keys():
                raise ValueError(f"a graph of {graph.method!r} has other states or backends than the first graph")

    @property
    def graphs(self) -> tuple[Manifest, ...]:
        return (self, *self.more_graphs)

    @property
    def portable_graphs(self) -> list[Manifest]:
        """The graphs that make up the model on each of its GPUs. The others only make it faster."""
        return [graph for graph in self.graphs if graph.archs == self.archs and not graph.specialised]

    @property
    def is_entry(self) -> bool:
        """Whether a call can start with this graph."""
        return self.stage is None or self.stage.follows is None

    @property
    def label(self) -> str:
        """How messages name this graph's model, with the method unless it is `forward`: "'chat' (method decode)"."""
        return repr(self.name) if self.method == FORWARD else f"{self.name!r} (method {self.method})"

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(graph.method for graph in self.graphs))

    @property
    def all_launches(self) -> tuple[Launch, ...]:
        return self.launches + self.generated

    def tf32_switch(self, backend: str) -> bool:
        """ONNX Runtime's `use_tf32`, for the graph that this backend built.

        One switch governs matmuls and convolutions, so it is on only if PyTorch allowed TF32 for both. It is also on
        if the graph has neither in float32: when it is off, ONNX Runtime logs errors for float16 convolutions.
        """
        return (self.matmul_tf32 and self.conv_tf32) or self.backends[backend].settings.get("tf32") == "unused"

    def kernel(self, op_type: str) -> KernelSpec:
        return next(kernel for kernel in self.kernels if kernel.op_type == op_type)

    @property
    def binaries(self) -> list[Binary]:
        return list(dict.fromkeys(v.binary for kernel in self.kernels for v in kernel.variants))

    def to_json(self) -> str:
        body = serde.encode(self)
        document = {"format_version": FORMAT_VERSION, "sha256": _checksum(body), **body}
        return json.dumps(document, separators=(",", ":")) + "\n"

    @staticmethod
    def from_json(text: str | bytes, what: str = "the manifest") -> Manifest:
        document = serde.parse(text, what)
        version = document.pop("format_version", None)
        checksum = document.pop("sha256", None)
        if type(version) is not int or version < 1:
            raise BundleError(f"Cannot read {what}: it has no valid format_version.", serde.RECOMPILE)
        if version > FORMAT_VERSION:
            raise BundleError(
                f"Cannot read {what}: its format is version {version}, and this kl-core reads up to "
                f"version {FORMAT_VERSION}.",
                "Upgrade kernel-lens on this host to the release that compiled the bundle.",
            )
        if checksum != _checksum(document):
            raise BundleError(f"Cannot read {what}: it does not match its checksum.", serde.RECOMPILE)
        return serde.decode(Manifest, document, what)


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
