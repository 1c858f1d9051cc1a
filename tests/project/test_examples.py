"""Each example checks its own results, on the GPU if there is one."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import both_backends, check, compile_function, device_of

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["quickstart", "softmax", "matmul", "attention", "nms"])
@pytest.mark.slow(keep_every=3)
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "matches" in capsys.readouterr().out


@pytest.mark.gpu
def test_chat():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs SmolLM2: {error}")
    done = subprocess.run([sys.executable, EXAMPLES / "chat.py"], capture_output=True, text=True)
    assert "Paris" in done.stdout, done.stderr[-4000:]


@pytest.mark.gpu
def test_liger_llama():
    """Liger's patches last for the process, so this gets its own."""
    pytest.importorskip("transformers")
    done = subprocess.run([sys.executable, EXAMPLES / "liger_llama.py"], capture_output=True, text=True)
    assert done.stdout.count("of eager's") == 4, done.stderr[-4000:]


def candidates(count, dtype=torch.float32, origin=0):
    corners = torch.rand(count, 2, dtype=dtype) + origin
    return torch.cat([corners, corners + 0.3], 1), torch.rand(count, dtype=dtype)


@both_backends
def test_the_nms_example_keeps_the_digits_of_float64(backend):
    example = runpy.run_path(str(EXAMPLES / "nms.py"))
    replacements = {example["nms_on_the_host"]: example["nms"]}
    torch.manual_seed(0)
    inputs = candidates(40, torch.float64, origin=1e8)  # In float32, each box would be a point.
    compiled = compile_function(example["detect"], inputs, backend, replacements=replacements)
    ours = compiled.run(tuple(tensor.to(device_of(backend)) for tensor in inputs), backend=backend)
    torch.testing.assert_close(ours, example["detect"](*inputs), rtol=0, atol=0, check_device=False)


@both_backends
@pytest.mark.parametrize("by_class", [False, True])
def test_the_nms_example_replaces_torchvisions_operator(by_class, backend):
    ops = pytest.importorskip("torchvision.ops")
    replacements = {torch.ops.torchvision.nms: runpy.run_path(str(EXAMPLES / "nms.py"))["nms"]}

    def detect(boxes, scores):
        if not by_class:
            return ops.nms(boxes, scores, 0.3)
        likely = scores > 0.2
        return ops.batched_nms(boxes[likely], scores[likely], (scores[likely] * 100).long() % 3, 0.3)

    torch.manual_seed(0)
    axes = {0: torch.export.Dim("boxes", min=2, max=512)}
    compiled = compile_function(detect, candidates(40), backend, dynamic_shapes=(axes, axes), replacements=replacements)
    for count in (2, 40, 201):
        check(compiled, detect, candidates(count), backend)
