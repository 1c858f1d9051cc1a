"""What `compile` and `load` return."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kernel_lens._kernels import Kernel, host_source
from kernel_lens._profiler import Profiler
from kl_core import Bundle, LoadedModel, Tuning, UsageError, Verification, open_bundle, require_backend_name

if TYPE_CHECKING:
    from kl_trace import CompiledModule


class CompiledModel(LoadedModel):
    """A bundle that can be run, looked into, compared with its module and timed."""

    @property
    def kernels(self) -> list[Kernel]:
        """A `Kernel` for each of the user's launches, in the order of the module's code.

        If the module branches on a tensor's value, this and `generated_kernels` follow the example's branch.
        """
        return [Kernel(graph, launch) for graph in self._examples_graphs() for launch in graph.manifest.launches]

    @property
    def generated_kernels(self) -> list[Kernel]:
        """A `Kernel` for each launch that the optimiser made of PyTorch's operators, in the order in which they run."""
        return [Kernel(graph, launch) for graph in self._examples_graphs() for launch in graph.manifest.generated]

    def _examples_graphs(self) -> list[Bundle]:
        """The graphs that a call on the example runs, in order.

        A read on the host, such as `x.item()`, splits a method into stages. Of the stages that may follow a read, the
        example's comes first in the bundle.
        """
        found = [self.bundle]
        last = self.bundle.manifest.stage
        if last is None:
            return found
        for graph in self.bundle.graphs()[0].later_stages:
            stage = graph.manifest.stage
            if stage is not None and stage.follows == last.number:
                found.append(graph)
                last = stage
        return found

    @property
    def graphs(self) -> list[CompiledModel]:
        """Each graph of each method as a model of its own, to look into. `bundle.manifest.method` says whose it is."""
        return [CompiledModel(graph) for graph in self.bundle.graphs()]

    def get_kernel_source(self, form: Literal["triton", "ttir", "ptx"] = "triton") -> str:
        """The source of all the user's kernels. A kernel that is launched several times appears once."""
        return "\n\n".join(dict.fromkeys(kernel.get_kernel_source(form) for kernel in self.kernels))

    def get_host_source(self, backend: str | None = None) -> str:
        """The generated C++ of a backend's library, by default the first backend's."""
        if backend is not None:
            require_backend_name(backend)
        return host_source(self.bundle, backend)

    def get_tuner_result(self) -> dict[int, Tuning]:
        """What `triton.autotune` chose at the example, by the number of each launch that it tunes."""
        return {kernel.number: result for kernel in self.kernels if (result := kernel.get_tuner_result())}

    def as_module(self, backend: str | None = None) -> CompiledModule:
        """A `torch.nn.Module` that calls this model, for inference."""
        from kl_trace import CompiledModule

        if backend is not None:
            require_backend_name(backend)
        return CompiledModule(self, backend)

    def verify(
        self,
        model: Any,
        inputs: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        backends: str | Sequence[str] | None = None,
        across_range: bool = True,
        max_elements: int | None = None,
        check: bool = True,
        method: str | None = None,
    ) -> Verification:
        """Compare each backend with the module `model`, at the edges of the range and in each kernel variant.

        `inputs` and `kwargs` are repeated or cut to each shape; left out, they are generated. Shapes with
        a tensor of more than `max_elements` are skipped. With `check`, a difference is a `ValidationError`.
        With neither inputs nor a `method`, it compares all methods.
        """
        from kl_trace import verify_bundle

        if max_elements is not None and (type(max_elements) is not int or max_elements < 1):
            raise UsageError(f"max_elements={max_elements!r} is not valid.", "Give a whole number from 1.")
        names: list[Any]
        if backends is None:
            names = self.backends
        elif isinstance(backends, Iterable) and not isinstance(backends, str):
            names = list(backends)
        else:
            names = [backends]
        compares_all = method is None and inputs is None and not kwargs
        methods = list(self.methods) if compares_all else [self.method_name(method)]
        result = verify_bundle(self.bundle, model, inputs, kwargs, methods, names, across_range, max_elements)
        if check:
            result.require()
        return result

    def get_profiler(
        self,
        model: Any = None,
        inputs: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        backend: str | None = None,
        method: str | None = None,
    ) -> Profiler:
        """A `Profiler` for one method on one backend.

        Given the module `model`, it times eager PyTorch too. Inputs that are left out are generated.
        """
        from kl_trace import entry_of, graph_of_call

        method = self.method_name(method)
        graph = graph_of_call(self.bundle, method, inputs, kwargs)
        module = None if model is None else entry_of(model, method)
        return Profiler(graph, module, inputs, kwargs, self._choose(backend).name)


def load(name_or_path: str | os.PathLike[str]) -> CompiledModel:
    """The model that was compiled under this name, or the bundle in this folder. Nothing is compiled."""
    return CompiledModel(open_bundle(name_or_path))
