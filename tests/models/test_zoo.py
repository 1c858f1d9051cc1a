"""Small models of today's architectures, on the GPU. Each gets a process, since Liger's patches are global."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ZOO = Path(__file__).parents[1] / "corpus" / "zoo.py"
NAMES = re.findall(r"^@model\ndef (\w+)", ZOO.read_text(), re.M)
NEEDS = {"lora": "peft", "nms_torchvision": "torchvision", "nms_torchvision_with_remedy": "torchvision"}
# These read values on the host, or call operators that have no form.
REFUSED = {"moe_eager"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_right_or_refused(name):
    pytest.importorskip(NEEDS.get(name, "transformers"))
    command = [sys.executable, "-m", "corpus.run_zoo", f"{name}:dynamic"]
    done = subprocess.run(command, cwd=ZOO.parent.parent, capture_output=True, text=True)
    print(done.stdout)
    assert f"RESULT {name}:dynamic: {'refused' if name in REFUSED else 'right'}" in done.stdout, done.stderr[-3000:]
