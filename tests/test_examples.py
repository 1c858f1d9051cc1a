"""Each example checks its own results, on the GPU if there is one."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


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
