"""A language model that PyTorch runs in the place of its bundle, which takes a second where compiling takes ten."""

import functools
from types import SimpleNamespace

import torch

from comparing import assert_matches
from corpus import language_models as tiny
from kernel_lens._llm.program import make_program
from kl_llm import LLM
from kl_trace import running_on

CPU = torch.device("cpu")


class _Methods:
    """What `LLM` needs of a loaded model."""

    name = "uncompiled"

    def __init__(self, program, folder):
        (folder / "llm").mkdir(parents=True, exist_ok=True)
        for name, data in program.files.items():
            (folder / name).write_bytes(data)
        self._decoder = program.decoder
        self.bundle = SimpleNamespace(manifest=SimpleNamespace(name="", files=program.files), file=folder.joinpath)

    def runner(self, backend, method):
        return None

    def run(self, inputs, backend, *, method, stream):
        with running_on(CPU), torch.no_grad():
            results = getattr(self._decoder, method)(*map(torch.from_numpy, inputs))
        return [result.numpy() for result in results or ()]

    def bind(self, *arguments, **options):
        step = functools.partial(self.run, *arguments, **options)
        step.check = lambda: None  # PyTorch raises in the call itself.
        return step


def uncompiled(model, folder, tokenizer=None, max_batch=3, max_length=24):
    return LLM(_Methods(make_program(model.eval(), tokenizer, max_batch, max_length, prefill_chunk=7), folder))


def assert_generates_alike(llm, model, prompts, count):
    with running_on(model.device):
        tokens, logits = zip(*(tiny.generated(model, prompt, count) for prompt in prompts), strict=True)
    assert llm.generate(prompts, count) == list(tokens)
    assert_matches(torch.from_numpy(llm.logits(prompts[::-1])), torch.stack(logits[::-1]).cpu())
