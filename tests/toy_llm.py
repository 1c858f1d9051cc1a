"""A toy language model with the methods of a compiled one, in numpy. The stand-in driver runs them lazily."""

import collections
import contextlib
import ctypes
import dataclasses
import itertools
import weakref
from types import SimpleNamespace

import cuda.bindings
import numpy as np
import pytest

import stand_in_cuda
from kl_core import Bound, CudaRunner, DeviceArray, Expr, RunError, Symbol, cuda_driver, get_gpu
from kl_core._arrays import device_array
from kl_llm import CONFIG_FILE, LLM, SCRAP_PAGE, TOKENIZER_FILE, ZERO_PAGE, Config

STORED = Config(vocabulary=256, max_batch=3, max_length=40, prefill_chunk=4, needs_clearing=True)
RECURRENT = dataclasses.replace(STORED, page_size=4, batch_sizes=[1, 3], chunk_sizes=[2, 3, 4])  # 3 has no graph.
PAGED = dataclasses.replace(RECURRENT, needs_clearing=False, pads_prompts=True, prefill_chunk=8, chunk_sizes=[4, 8])
POISON, BAD_INDEX = 255, 254
_NAN = -7  # What a poisoned call leaves in the cache.


def follow(tokens):
    """It depends on every token and its position."""
    return sum((place + 3) * token for place, token in enumerate(tokens)) % 127


def expected(prompt, count, rule=follow):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(rule(tokens))
    return tokens[len(prompt) :]


def bundle_of(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    logits = SimpleNamespace(dtype="float32")
    pool = SimpleNamespace(shape=(Expr.of("slots"), Expr.of(1)), dtype="int64")
    domain = SimpleNamespace(symbols=[Symbol("slots", 1, 1 << 16)], violation=lambda sizes: sizes.get("length") == 3)
    decode = SimpleNamespace(inputs=[None, None, None, pool], results=[logits, logits], domain=domain, example={})
    graphs = [SimpleNamespace(method=method, signature=decode) for method in ("decode", "prefill")]
    manifest = SimpleNamespace(name="toy", files=files, graphs=graphs, portable_graphs=graphs)
    return SimpleNamespace(manifest=manifest, file=folder.joinpath)


class Toy:
    """A loaded model whose likeliest token is `rule` of the tokens so far. With a `driver`, it works on its streams.

    Its cache holds the tokens themselves. `POISON` spoils all that its call writes there, as a NaN does.
    """

    name = "toy"
    methods = ()

    def __init__(self, bundle, driver=None, rule=follow):
        self.bundle, self.rule, self._driver = bundle, rule, driver
        self.manifest = bundle.manifest
        self.config = Config.of(bundle) if CONFIG_FILE in bundle.manifest.files else STORED
        self.queued, self.ran, self.bound, self.tokens_read = collections.Counter(), collections.Counter(), 0, 0
        self.reset_state()

    def reset_state(self):
        self.rows = [[] for _ in range(self.config.max_batch + 2)]

    def load_weights(self, weights, prefix):
        self.rule = weights

    def close(self):
        pass

    def runner(self, backend, method):
        return SimpleNamespace(first_graph=object.__new__(CudaRunner) if self._driver else None)

    def run(self, inputs, backend, *, method, stream):
        self.bind(inputs, backend, outputs=None, method=method, stream=stream)()

    def bind(self, inputs, backend, *, outputs, method, stream):
        self.bound += 1
        arrays = [_on_host(array) for array in (*inputs, *(outputs or ()))]
        function = getattr(self, f"_{method}" if self.config.page_size else f"_stored_{method}")
        faults = []

        def work():
            self.ran[method] += 1
            if method in ("prefill", "decode") and BAD_INDEX in arrays[0]:
                faults.append(method)
            else:
                function(*arrays)

        def check():
            if self._driver:
                self._driver.finish()
            if faults:
                faults.clear()
                raise RunError("An index is out of range.")

        def launch():
            self.queued[method] += 1
            if self._driver:
                self._driver.put(stream, work)
            else:
                work()
                check()

        return Bound(outputs, launch, inputs, check, lambda: bool(faults))

    def _slot(self, pages, position):
        return pages[position // self.config.page_size] * self.config.page_size + position % self.config.page_size

    def _prefill(self, tokens, start, count, pages, pool):
        assert len(tokens) in set(self.config.chunk_sizes) - {3} and (self.config.pads_prompts or count == len(tokens))
        self.tokens_read += count[0]
        real = tokens[: count[0]]
        pool[self._slot(pages[0], start + np.arange(count[0])), 0] = _NAN if POISON in real else real
        self.rows[self.config.max_batch] += real.tolist()

    def _decode(self, tokens, positions, pages, pool, logits):
        assert len(tokens) in self.config.batch_sizes and ZERO_PAGE not in pages
        for row, position in enumerate(positions):
            pool[self._slot(pages[row], position), 0] = tokens[row]
        for row, position in enumerate(positions):
            past = pool[self._slot(pages[row], np.arange(position + 1)), 0].tolist()
            self.rows[row] = [*self.rows[row], int(tokens[row])]
            if self.config.needs_clearing and pages[row, 0] != SCRAP_PAGE and _NAN not in past:
                past = self.rows[row] if self.rows[row] == past else [POISON]
            self._set_logits(logits[row], past)

    def _set_logits(self, logits, past):
        logits[:] = np.nan if {POISON, _NAN} & set(past) else -np.arange(len(logits)) / 100
        logits[self.rule(past)] += 5

    def _move(self, source, target):
        self.rows[target[0]] = list(self.rows[source[0]])

    def _sample(self, logits, tokens, positions, forced, seeds, sampling, chosen):
        drawn = np.where(sampling[..., 0] > 0, (seeds + positions) % 127, logits.argmax(1))
        chosen[:] = np.where(forced >= 0, forced, np.where(np.isnan(logits).any(1), -1, drawn))
        tokens[:], forced[:] = chosen.clip(0), -1
        positions[:] = (positions + 1).clip(max=self.config.max_length - 1)

    def _sample_unfiltered(self, *arrays):
        temperature, top_k, top_p = arrays[5].T
        assert ((temperature == 0) | ((top_k == 0) & (top_p == 1))).all(), "This method would ignore a row's filter."
        self._sample(*arrays)

    def _sample_adjusted(self, logits, *arrays):
        *sampled, adjustments, history, prompt_lengths, allowed, chosen = arrays
        is_allowed = np.unpackbits(allowed.view(np.uint8), axis=1, bitorder="little")[:, : logits.shape[1]]
        scores = np.where(is_allowed | np.isnan(logits), logits, -np.inf)
        for row, tokens in enumerate(history):
            answer = tokens[prompt_lengths[row] :]
            scores[row, answer[answer >= 0]] -= 10 * adjustments[row, 1]
        self._sample(scores, *sampled, chosen)

    def _rank(self, logits, tokens, logprobs, top_logprobs, top_tokens):
        top_tokens[:] = np.argsort(-logits, 1)[:, : top_tokens.shape[1]]
        top_logprobs[:] = np.take_along_axis(logits, top_tokens, 1)
        logprobs[:] = logits[np.arange(len(tokens)), tokens]

    def _stored_clear(self, row):
        self.rows[row[0]] = []

    def _stored_prefill(self, tokens, row, start):
        assert 2 <= len(tokens) <= self.config.prefill_chunk and start == len(self.rows[row[0]])
        self.rows[row[0]] += tokens.tolist()

    def _stored_decode(self, tokens, positions, forced, seeds, sampling, chosen, logits):
        for row, token in enumerate(tokens):
            self.rows[row].append(int(token))
            self._set_logits(logits[row], self.rows[row])
        self._sample(logits, tokens, positions, forced, seeds, sampling, chosen)


def _on_host(array):
    if isinstance(array, list):
        return _on_host(*array)
    if isinstance(array, DeviceArray):
        return stand_in_cuda.at(array.address, int(np.prod(array.shape)), array.dtype).reshape(array.shape)
    return array


def toy_llm(folder, config=PAGED, driver=None, rule=follow, tokenizer=None, **options):
    files = {CONFIG_FILE: config.to_bytes()} | ({TOKENIZER_FILE: tokenizer.to_str().encode()} if tokenizer else {})
    return LLM(Toy(bundle_of(folder, files), driver, rule), **options)


def byte_tokenizer():
    """Each byte is a token."""
    tokenizers = pytest.importorskip("tokenizers")
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    made = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(sorted(bytewise.alphabet()), itertools.count())), []))
    made.pre_tokenizer, made.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return made


class _Driver(stand_in_cuda.Driver):
    def _cuEventSynchronize(self, event):
        self._run(*self._events[event])

    def _cuMemFreeHost(self, address):
        ctypes.memset(address, 0xFF, 8)
        self._freed.append(self.memory.pop(address))

    def _cuMemsetD8Async(self, address, value, size, stream):
        self.put(stream, lambda: ctypes.memset(address, value, size))

    def _cuMemGetInfo(self):
        return stand_in_cuda.OK, 1 << 20, 1 << 20


@contextlib.contextmanager
def stand_in_driver():
    made, arrays = _Driver(), weakref.WeakSet()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda.bindings, "driver", made)
        patch.setattr(device_array, "_spare", collections.deque())
        patch.setattr(DeviceArray, "__setattr__", lambda *a: (arrays.add(a[0]), object.__setattr__(*a))[1])
        cuda_driver.cache_clear(), get_gpu.cache_clear()
        try:
            yield made
        finally:
            for array in list(arrays):  # No later test may be handed its memory.
                vars(array)["address"] = 0
            cuda_driver.cache_clear(), get_gpu.cache_clear()
