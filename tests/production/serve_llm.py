"""Generates from an export where PyTorch cannot be imported: serve_llm.py FOLDER [BACKEND]

It reads the prompts in FOLDER/expected.json, and prints what it finds as JSON.
"""

import json
import sys
from pathlib import Path

if sys.argv[2:] != ["reference"]:  # That backend is Triton's interpreter.
    sys.modules.update(dict.fromkeys(["torch", "triton", "transformers", "kernel_lens", "kl_trace"]))

import kl_llm

folder = Path(sys.argv[1])
expected = json.loads((folder / "expected.json").read_text())
prompts, count = expected["prompts"], len(expected["tokens"][0])
with kl_llm.load(folder / "bundle", *sys.argv[2:]) as llm:
    found = {
        "tokens": llm.generate(prompts, count),
        "logits": llm.logits(prompts).tolist(),
        "streamed": list(llm.stream(prompts[0], count)),
        "sampled": [llm.generate(prompts[1:], count, temperature=3.0, top_p=0.9, seed=seed) for seed in (1, 1, 2)],
    }
print(json.dumps(found))
