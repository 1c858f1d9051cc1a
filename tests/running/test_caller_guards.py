"""The guards on a caller's own arrays hold in each call, also once a runner has a shortcut for them."""

import dataclasses

import pytest
import torch
from torch.overrides import TorchFunctionMode

import kernel_lens as kl
from kl_core import Assumption, LoadedModel
from support import both_backends, compile_function, device_of


class Clipped(torch.Tensor):
    def tanh(self):
        return super().tanh().clamp(max=0.5)


class Passing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def assuming(compiled, assumption):
    manifest = compiled.bundle.manifest
    manifest = dataclasses.replace(
        manifest, signature=dataclasses.replace(manifest.signature, assumptions=(assumption,))
    )
    return LoadedModel(dataclasses.replace(compiled.bundle, manifest=manifest))


@both_backends
def test_each_call_is_guarded(backend):
    x, y = (torch.randn(2, 2, device=device_of(backend)) for _ in range(2))
    first, second = torch.randn(2, 4, 2, device=x.device)[:, :2]
    compiled = compile_function(lambda a, b: a.tanh() + b, [x, y], backend)
    refused = {"distinct": (x, x), "separate": (first, second), "layout": (x, y.T), "start": (x, second)}
    for kind, inputs in refused.items():
        with assuming(compiled, Assumption(kind, (0, 1), "model.py:3")) as model:
            for _ in range(3):
                torch.testing.assert_close(model(x, y), x.tanh() + y)
            for call in (model.run, model.bind):
                with pytest.raises(kl.InputError, match=r"model\.py:3 can tell"):
                    call(inputs)
    for _ in range(3):
        with torch.device(x.device):
            torch.testing.assert_close(compiled(x, torch.nn.Parameter(y)), x.tanh() + y)
    with pytest.raises(kl.InputError, match="Clipped, whose own tanh"):
        compiled(x.as_subclass(Clipped), y)
    with Passing(), pytest.raises(kl.UsageError, match="mode Passing"):
        compiled(x, y)
