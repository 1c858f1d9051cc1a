"""Serves a bundle's methods."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kl_core._arrays.views import view_of
from kl_core._errors import InputError, KernelLensError, UsageError
from kl_core._model import LoadedModel
from kl_core._spec.dtypes import DTYPES
from kl_core.triton_server._flat import flatten
from kl_core.triton_server._instance import Instance
from kl_core.triton_server._messages import Array, array_of, failure_of, response_of, server
from kl_core.triton_server._sequences import Sequences


@dataclass(frozen=True)
class _MethodCall:
    """The method that a request names, and its inputs."""

    method: str
    arrays: tuple[Array, ...]


class ServedModel:
    """A bundle in the server's Python backend.

    The server calls `initialize`, then `execute` for each batch, and `finalize`. A request that fails does not fail the
    others of its batch.
    """

    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._instance = instance = Instance(arguments)
        bundle, self._endpoints = flatten(instance.bundle)
        self._model = LoadedModel(bundle)
        self._sequences = None
        with instance.on_device():
            instance.load_graphs(self._model)
            if (scheduler := instance.config.get("sequence_batching")) is not None:
                most = scheduler.get("oldest", {}).get("max_candidate_sequences", 1)
                idle_s = int(scheduler["max_sequence_idle_microseconds"]) / 1e6
                self._sequences = Sequences(self._model, instance.backend, most, idle_s)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        with self._instance.on_device():
            joined: dict[int, Any] = {}
            if self._instance.config["max_batch_size"] and len(requests) > 1:
                joined = self._answer_together(requests)
            return [joined[at] if at in joined else self._answer(request) for at, request in enumerate(requests)]

    def finalize(self) -> None:
        self._model.close()

    def _answer(self, request: Any) -> Any:
        try:
            with self._turn(request):
                return response_of(self._run(self._read(request)))
        except Exception as error:  # Raising it would fail the whole batch.
            return failure_of(error)

    def _answer_together(self, requests: Sequence[Any]) -> dict[int, Any]:
        """Run the requests that fit together as batches, and give their responses by position.

        A batch that fails gets no responses. Its requests then run alone, which shows which one is at fault.
        """
        batches: dict[tuple[Any, ...], dict[int, _MethodCall]] = {}
        for at, request in enumerate(requests):
            with contextlib.suppress(KernelLensError):
                call = self._read(request)
                kind = (call.method, *(array.shape[1:] for array in call.arrays))
                batches.setdefault(kind, {})[at] = call
        responses: dict[int, Any] = {}
        for calls in batches.values():
            if len(calls) > 1:
                with contextlib.suppress(KernelLensError):
                    results = self._run_joined(list(calls.values()))
                    responses.update(zip(calls, map(response_of, results), strict=True))
        return responses

    def _run_joined(self, calls: list[_MethodCall]) -> list[dict[str, Array]]:
        columns = zip(*(call.arrays for call in calls), strict=True)
        results = self._run(_MethodCall(calls[0].method, tuple(map(np.concatenate, columns))))
        ends = list(itertools.accumulate((len(call.arrays[0]) for call in calls), initial=0))
        if any(result.shape[:1] != (ends[-1],) for result in results.values()):
            raise UsageError("A result does not have a row for each row of the batch.")
        return [{name: rows[start:end] for name, rows in results.items()} for start, end in itertools.pairwise(ends)]

    def _run(self, call: _MethodCall) -> dict[str, Array]:
        results = self._model.run(call.arrays, self._instance.backend, method=call.method)
        # With no inputs to follow, a runner may answer in torch's tensors.
        return {name: _as_numpy(result) for name, result in results.items()}

    def _turn(self, request: Any) -> contextlib.AbstractContextManager[None]:
        if self._sequences is None:
            return contextlib.nullcontext()
        starts = bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
        ends = bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
        return self._sequences.turn(request.correlation_id(), starts=starts, ends=ends)

    def _read(self, request: Any) -> _MethodCall:
        parameters = json.loads(request.parameters())
        method = self._method_of(parameters)
        _require_constants(self._endpoints[method].constants, parameters)
        ports = self._endpoints[method].inputs
        given = {tensor.name(): tensor for tensor in request.inputs()}
        if given.keys() != {port.name for port in ports}:
            raise InputError(
                f"The method {method!r} takes the inputs {[port.name for port in ports]}, and {list(given)} came.",
                "Send those, or name another method in the request's parameter `method`.",
            )
        arrays = [array_of(given[port.name]).view(DTYPES[port.dtype].numpy()) for port in ports]
        pairs = zip(arrays, ports, strict=True)
        return _MethodCall(method, tuple(array if port.dims else array.reshape(()) for array, port in pairs))

    def _method_of(self, parameters: Mapping[str, Any]) -> str:
        try:
            return self._model.method_name(parameters.get("method"))
        except UsageError as error:
            remedy = f"Name one of {list(self._endpoints)} in the request's parameter `method`."
            raise InputError(error.cause, remedy) from None


def _require_constants(constants: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
    """A request may repeat a constant of `forward` as a parameter, also as text. It may not ask for another value."""
    for name in (constants.keys() & parameters.keys()) - {"method"}:
        if parameters[name] not in (constants[name], str(constants[name])):
            raise InputError(
                f"The model was compiled for {name}={constants[name]!r}, and {parameters[name]!r:.80} came.",
                "Arguments that are not tensors are fixed. Compile the model with that value, or make it a tensor.",
            )


def _as_numpy(result: Any) -> Array:
    if isinstance(result, np.ndarray):
        return result
    view = view_of(result.cpu(), "a result")
    return view.raw().view(DTYPES[view.dtype].numpy())
