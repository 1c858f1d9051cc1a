"""Requests that share a model: each gets the tokens that it would get alone."""

import asyncio
import contextlib
import dataclasses
import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kl_core import RunError, UsageError
from stand_in_cuda import Status
from toy_llm import BAD_INDEX, PAGED, POISON, RECURRENT, STORED, expected, follow, stand_in_driver, toy_llm

PROMPTS = [[5], [7, 1], [9, 8, 7], list(range(1, 7)), list(range(20, 34))]
CONFIGS = {"paged": PAGED, "recurrent": RECURRENT, "stored": STORED}
CONFIGS["no_chunks"] = dataclasses.replace(RECURRENT, chunk_sizes=[])


@pytest.fixture(params=["host", "cuda"])
def driver(request):
    with stand_in_driver() if request.param == "cuda" else contextlib.nullcontext() as made:
        yield made


@pytest.fixture(params=CONFIGS)
def llm(request, driver, tmp_path):
    with toy_llm(tmp_path, CONFIGS[request.param], driver) as made:
        yield made


@contextlib.contextmanager
def paused(llm):
    """Inside the block the scheduler takes no step, so all that is submitted there arrives at once."""
    llm.start()
    waiting, resumed = threading.Event(), threading.Event()
    llm._worker._orders.put(lambda: (waiting.set(), resumed.wait()))
    waiting.wait()
    try:
        yield
    finally:
        resumed.set()


def at_rest(llm):
    """The statistics, once the scheduler has nothing left to do."""
    while (statistics := llm.statistics).running or statistics.waiting or not llm._worker._orders.empty():
        time.sleep(0.001)  # One pause after another could keep the scheduler from ever taking a step.
    with paused(llm):
        return llm.statistics


def test_more_prompts_than_rows_each_get_their_own_tokens(llm):
    assert llm.generate(PROMPTS, 7) == [expected(prompt, 7) for prompt in PROMPTS]
    assert llm.generate(np.array(PROMPTS[3]), 2) == list(llm.stream(PROMPTS[3], 2)) == expected(PROMPTS[3], 2)
    assert llm.generate(PROMPTS, 0) == [[]] * len(PROMPTS)
    assert llm.logits(PROMPTS).argmax(1).tolist() == list(map(follow, PROMPTS))


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.5}])
def test_steps_search_for_a_floor_only_while_some_row_has_one(limit, driver, tmp_path):
    with toy_llm(tmp_path, PAGED, driver) as llm:
        llm.start()
        before = llm.model.ran.copy()
        with paused(llm):
            streams = [llm.stream([5], 9, temperature=1.0), llm.stream([7], 3, temperature=1.0, **limit)]
        assert [len(list(stream)) for stream in streams] == [9, 3]
        ran = llm.model.ran - before
    assert (ran["sample"], ran["sample_unfiltered"]) == (3, 6)


def test_each_row_ends_at_its_stop_token_or_with_the_cache(llm):
    whole = [expected(prompt, llm.config.max_length - len(prompt)) for prompt in PROMPTS]
    assert llm.generate(PROMPTS) == whole
    stop = whole[1][2]
    cut = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in whole]
    assert llm.generate(PROMPTS, stop_tokens=[stop]) == cut != whole


@pytest.mark.parametrize("name", ["paged", "recurrent"])
@pytest.mark.parametrize("seed", range(6))
def test_tokens_depend_on_no_neighbour_order_prefix_or_full_cache(name, seed, driver, tmp_path):
    draw = random.Random(seed)
    stems = [draw.choices(range(100), k=24) for _ in range(3)]
    calls = []
    for _ in range(40):
        prompt = draw.choice(stems)[: draw.randint(1, 24)] + draw.choices(range(100), k=draw.randint(0, 3))
        options = draw.choice([{}, {}, {"temperature": 1, "seed": draw.randrange(9)}, {"presence_penalty": 1}])
        calls.append((prompt, draw.randint(1, 13), options | {"stop_tokens": draw.sample(range(127), 4)}))
    with toy_llm(tmp_path, CONFIGS[name], reuse_prefixes=False) as llm:
        alone = [llm.generate(prompt, count, **options) for prompt, count, options in calls]
    with toy_llm(tmp_path, CONFIGS[name], driver, cache_tokens=44) as llm:
        order = draw.sample(range(len(calls)), len(calls))
        streams = {}
        for wave in (order[:25], order[25:]):
            with paused(llm):
                streams |= {at: llm.stream(calls[at][0], calls[at][1], **calls[at][2]) for at in wave}
                left = [llm.stream(draw.choice(stems), 9) for _ in range(3)]
                faulty = llm.stream([*stems[0][:9], draw.choice([POISON, BAD_INDEX]), 1], 3)
            next(left[0])
            del left
            with pytest.raises(RunError):
                list(faulty)
        assert [list(streams[at]) for at in range(len(calls))] == alone
        statistics = at_rest(llm)
    assert statistics.cache_tokens_in_use == 0 and bool(statistics.reused_tokens) == (name == "paged")
    greedy = [(call, tokens) for call, tokens in zip(calls, alone, strict=True) if len(call[2]) == 1]
    assert all(tokens == expected(call[0], len(tokens)) for call, tokens in greedy)


def test_a_full_cache_puts_the_newest_request_off_and_loses_none(driver, tmp_path):
    with toy_llm(tmp_path, PAGED, driver, cache_tokens=40) as llm:
        assert llm.generate(PROMPTS[:3], 36) == [expected(prompt, 36) for prompt in PROMPTS[:3]]
        assert llm.statistics.preemptions > 0


def test_a_shared_start_and_an_earlier_turn_are_not_read_again(driver, tmp_path):
    with toy_llm(tmp_path, PAGED, driver) as llm:
        llm.start()
        system, before = list(range(16)), llm.model.tokens_read
        first, second = llm.complete([[*system, 50, 51], [*system, 60, 61]], 12)
        assert (first.reused_tokens, second.reused_tokens, llm.model.tokens_read - before) == (0, 16, 16)
        (turn,) = llm.complete(prompt := [*system, 50, 51, *first.tokens, 7], 3)
        assert turn.reused_tokens >= 24 and turn.tokens == expected(prompt, 3)


def test_steps_stay_queued_and_no_call_is_bound_under_traffic(tmp_path):
    with stand_in_driver() as driver:
        with toy_llm(tmp_path, RECURRENT, driver) as llm:
            llm.start()
            toy, bound, waits, ahead = llm.model, llm.model.bound, driver.counts["cuStreamSynchronize"], []
            toy.rule = lambda tokens: (ahead.append(toy.queued["decode"] - toy.ran["decode"]), follow(tokens))[1]
            llm.generate(PROMPTS[2], 6)
            assert ahead[-6:] == [2, 2, 2, 2, 1, 0]
            llm.complete(PROMPTS, 5, logprobs=1, presence_penalty=1)
            assert (toy.bound, driver.counts["cuStreamSynchronize"]) == (bound, waits)
        assert driver.counts["cuMemFreeHost"] == 2 and driver.counts["cuStreamDestroy"] == 1


def test_an_unread_stream_holds_up_nobody(llm):
    stream = llm.stream(PROMPTS[4], 9)
    first = next(stream)
    assert llm.generate(PROMPTS[2], 5) == expected(PROMPTS[2], 5)
    with ThreadPoolExecutor(1) as other:
        assert [first, *other.submit(list, stream).result()] == expected(PROMPTS[4], 9)


def test_threads_and_coroutines_read_side_by_side(llm):
    async def read(prompt):
        return [token async for token in llm.stream(prompt, 20)]

    async def read_all():
        abandoned = asyncio.ensure_future(read(PROMPTS[0]))
        await asyncio.sleep(0)
        abandoned.cancel()
        return await asyncio.gather(*map(read, PROMPTS))

    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda prompt: list(llm.stream(prompt, 20)), PROMPTS * 3)
        assert [*asyncio.run(read_all()), *found] == [expected(prompt, 20) for prompt in PROMPTS * 4]


def test_a_stream_that_is_closed_or_dropped_takes_no_step(tmp_path):
    with toy_llm(tmp_path) as llm:
        with paused(llm):
            llm.stream(PROMPTS[0], 30)
            with llm.stream(PROMPTS[1], 30) as closed:
                pass
        assert list(closed) == [] and at_rest(llm).generated_tokens == 0


@pytest.mark.parametrize(("token", "cause"), [(POISON, "not finite"), (BAD_INDEX, "out of range")])
@pytest.mark.parametrize("place", [8, 11])
def test_a_faulty_request_fails_alone(llm, token, cause, place):
    """In a chunk, the poison reaches a page that the last request shares."""
    stem = list(range(12))
    if not llm.config.page_size and token == BAD_INDEX:
        place = 11  # The stand-in reports only for bound calls, and a stored model's prefill is none.
    with paused(llm):
        prompts = (PROMPTS[3], [*stem[:place], token, *stem[place + 1 :]], stem)
        before, faulty, after = (llm.stream(prompt, 9) for prompt in prompts)
    with pytest.raises(RunError, match=cause):
        list(faulty)
    assert [list(before), list(after)] == [expected(PROMPTS[3], 9), expected(stem, 9)]


def test_new_weights_come_between_steps_and_leave_nothing_in_the_cache(driver, tmp_path):
    def other(tokens):
        return (follow(tokens) + 1) % 127

    with toy_llm(tmp_path, PAGED, driver) as llm:
        stream = llm.stream(PROMPTS[4], 26)
        tokens = [next(stream)]
        llm.load_weights(other)
        tokens += stream
        prompt = PROMPTS[4]
        mixes = [(old := expected(prompt, count)) + expected(prompt + old, 26 - count, other) for count in range(1, 27)]
        assert tokens in mixes
        llm.load_weights(follow)
        (answer,) = llm.complete(PROMPTS[4], 4)
        assert (answer.tokens, answer.reused_tokens) == (expected(PROMPTS[4], 4), 0)


def test_an_unexpected_failure_ends_the_requests_and_not_the_scheduler(tmp_path):
    with toy_llm(tmp_path, rule=lambda tokens: 1 // 0) as llm:
        with pytest.raises(ZeroDivisionError):
            llm.generate(PROMPTS, 2)
        llm.model.rule = follow
        assert llm.generate(PROMPTS[0], 2) == expected(PROMPTS[0], 2) and llm.is_healthy


@pytest.mark.parametrize("name", CONFIGS)
def test_a_fault_on_the_gpu_ends_every_request_and_the_models_health(name, tmp_path):
    """Once the first step has run, every copy and wait fails. The first request's last step is queued by then."""
    calls = ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuEventSynchronize")
    with stand_in_driver() as driver, toy_llm(tmp_path, CONFIGS[name], driver) as llm:

        def fault(tokens):
            driver.failing |= dict.fromkeys(calls, Status.CUDA_ERROR_ILLEGAL_ADDRESS)
            return follow(tokens)

        with paused(llm):
            llm.model.rule = fault
            streams = [llm.stream(prompt, count) for prompt, count in zip(PROMPTS, (2, 9, 9, 9, 9), strict=True)]
        with pytest.raises(RunError, match="ILLEGAL_ADDRESS"):
            list(streams.pop())
        with paused(llm):
            assert not llm.is_healthy
        for stream in streams:
            assert all(reader.request.is_over for reader in stream._readers.values())
        with pytest.raises(RunError, match="has had a fault"):
            llm.generate([1], 1)
        driver.failing.clear()


def test_closing_ends_what_is_unfinished(tmp_path):
    llm = toy_llm(tmp_path)
    with paused(llm):
        stream = llm.stream(PROMPTS[0], 30)
        llm._worker._orders.put(None)
    llm.close()
    for call in (lambda: list(stream), lambda: llm.generate([1], 1)):
        with pytest.raises(UsageError, match="is closed"):
            call()


def test_a_dropped_model_ends_its_thread(tmp_path):
    llm = toy_llm(tmp_path)
    llm.generate([1], 1)
    thread = llm._worker._thread
    del llm
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.parametrize("tokens", [39, 1 << 20, 40.0])
def test_a_cache_must_hold_the_longest_answer(tokens, tmp_path):
    with pytest.raises(UsageError, match="from 40, which is max_length"):
        toy_llm(tmp_path, cache_tokens=tokens).start()
