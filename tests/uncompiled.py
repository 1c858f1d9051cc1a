"""A language model's methods, run in PyTorch behind the real scheduler. That takes no compile."""

from types import SimpleNamespace

import torch

from comparing import assert_matches
from corpus import language_models as tiny
from kernel_lens._llm.program import make_program
from kl_core import Bound, Expr, Symbol
from kl_llm import LLM
from kl_trace import running_on

CPU = torch.device("cpu")


def _described(shape, dtype):
    return SimpleNamespace(shape=tuple(map(Expr.of, shape)), dtype=str(dtype).removeprefix("torch."))


class _Methods:
    """What `LLM` needs of a loaded model."""

    name = "uncompiled"
    methods = ()

    def __init__(self, program, folder):
        (folder / "llm").mkdir(parents=True, exist_ok=True)
        for name, data in program.files.items():
            (folder / name).write_bytes(data)
        self._decoder = program.decoder
        pools = [_described(("slots", pool.shape[1]), pool.dtype) for pool in program.methods["decode"].inputs[3]]
        logits = _described((), program.methods["rank"].inputs[0].dtype)
        domain = SimpleNamespace(symbols=[Symbol("slots", 1, 1 << 20)], violation=lambda sizes: None)
        signature = SimpleNamespace(inputs=[None] * 3 + pools, results=[logits], domain=domain, example={})
        graphs = [SimpleNamespace(method=method, signature=signature) for method in ("decode", "prefill")]
        self.manifest = SimpleNamespace(name="", files=program.files, graphs=graphs, portable_graphs=graphs)
        self.bundle = SimpleNamespace(manifest=self.manifest, file=folder.joinpath)

    def runner(self, backend, method):
        return SimpleNamespace(first_graph=None)

    def bind(self, inputs, backend, *, outputs, method, stream):
        tensors = torch.utils._pytree.tree_map(torch.from_numpy, inputs)

        def launch():
            with running_on(CPU), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                results = torch.utils._pytree.tree_leaves(getattr(self._decoder, method)(*tensors))
            for output, result in zip(outputs or (), results, strict=False):
                output[...] = result.numpy()

        return Bound(outputs, launch, None)

    def close(self):
        pass


def uncompiled(model, folder, tokenizer=None, max_batch=3, max_length=24, prefill_chunk=7, **options):
    program = make_program(model.eval(), tokenizer, max_batch, max_length, prefill_chunk)
    return LLM(_Methods(program, folder), **options)


def assert_generates_alike(llm, model, prompts, count):
    with running_on(model.device):
        tokens, logits = zip(*(tiny.generated(model, prompt, count) for prompt in prompts), strict=True)
    assert llm.generate(prompts, count) == list(tokens)
    assert_matches(torch.from_numpy(llm.logits(prompts[::-1])), torch.stack(logits[::-1]).cpu())
