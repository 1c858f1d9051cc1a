"""Whether a model gives its own logits with a fixed cache, over the whole of `max_length`."""

import pytest
import torch

import kernel_lens as kl
from support import both_backends, device_of

pytest.importorskip("transformers")

from corpus import language_models as tiny
from kernel_lens._llm.program import _Examples, make_program
from uncompiled import assert_generates_alike, uncompiled

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 128}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
MAMBA2 = {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 8, "initializer_range": 0.02}


def program_of(model, max_length=None, max_batch=2):
    return make_program(model.eval(), None, max_batch, max_length, 8)


def gpt2(**options):
    return tiny.from_config("gpt2", num_attention_heads=4, num_hidden_layers=1, **options)


@both_backends
def test_local_attention_that_reads_the_cache_length_generates_alike(backend):
    model = tiny.gpt_neo(window_size=32).to(device_of(backend)).eval()
    options = {"max_batch": 2, "max_length": 128, "prefill_chunk": 24, "optimize": backend != "reference"}
    with kl.compile_causal_lm(model, backends=backend, **options) as llm:
        assert_generates_alike(llm, model, tiny.prompts(6, 45), 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("window", "max_length", "is_hidden"), [(256, 2048, True), (256, 257, True), (256, 256, False)]
)
def test_keys_are_moved_only_for_a_model_that_would_hide_some(window, max_length, is_hidden, dtype):
    """With small weights, attention moves the logits least."""
    model = tiny.gpt_neo(window_size=window, max_position_embeddings=2048, initializer_range=0.02).to(dtype)
    assert program_of(model, max_length).decoder.reader.right_aligned == is_hidden


def test_the_past_of_a_steps_example_is_the_models_own():
    """The chunks do not divide the past, and the model has recurrent state too, which must start at zero."""
    model = tiny.FAMILIES["falcon_h1"]().eval()
    program = make_program(model, None, 2, 44, 8)
    examples = _Examples(program.decoder, program.config, torch.float32)
    with torch.no_grad():
        examples.write_past(program.decoder)
        cache = model((torch.arange(1, 23)[None] * 7919) % tiny.VOCABULARY).past_key_values
    _, position, pages, pools = examples.methods()["decode"].inputs
    written = pools[0][pages[0, 0] * program.config.page_size :][: position.item()]
    torch.testing.assert_close(written, cache.layers[0].keys[0].transpose(0, 1).flatten(1))
    assert not any(state.any() for state in program.decoder.recurrent.buffers())


def with_true_window(window):
    """Its masks have this window, whatever its config says."""
    model = tiny.from_config("mistral", **tiny.HEADS, sliding_window=600)

    def enter(*_):
        model.config.sliding_window = window

    def leave(*_):
        model.config.sliding_window = 600

    model.register_forward_pre_hook(enter)
    model.register_forward_hook(leave)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.llama(sliding_window=600),
        lambda: with_true_window(599),
        lambda: with_true_window(601),
        lambda: with_true_window(None),
    ],
    ids=["ignored", "one_shorter", "one_longer", "none"],
)
def test_a_window_that_is_not_the_declared_one_is_refused_where_it_matters(build, dtype):
    model = build().to(dtype)
    for max_length in (602, 4096):
        with pytest.raises(kl.TraceError, match=f"(?s)at position {max_length - 1}.*lower max_length"):
            program_of(model, max_length)
    assert program_of(model, 599).config.max_length == 599


def test_a_model_that_gives_all_rows_the_first_ones_positions_serves_one_row():
    model = tiny.llama()
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": first_row(kwargs["position_ids"])}), with_kwargs=True
    )

    def first_row(positions):
        return None if positions is None else positions[:1]

    with pytest.raises(kl.TraceError, match="its logits differ"):
        program_of(model, 64, max_batch=2)
    assert program_of(model, 64, max_batch=1).config.max_batch == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_starts_each_chunk_from_an_empty_state_reads_prompts_by_steps(dtype):
    """With small weights, a state of two tokens is far within the tolerance."""
    model = tiny.from_config("mamba2", **MAMBA2, num_hidden_layers=1).to(dtype)

    def forget(_, args, kwargs):
        cache = kwargs.get("cache") or kwargs.get("cache_params")
        if cache and kwargs["input_ids"].shape[1] > 1 and (state := cache.layers[0].recurrent_states[0]) is not None:
            state.zero_()

    assert program_of(model, 64).config.chunk_sizes
    model.register_forward_pre_hook(forget, with_kwargs=True)
    assert not program_of(model, 64).config.chunk_sizes


def test_a_model_whose_logits_follow_the_length_that_its_cache_states_is_refused():
    """Llama 4 scales its queries by that length, in steps of `floor_scale`. The change is within the tolerance."""
    model = tiny.llama4(floor_scale=64, attn_scale=1e-4)
    assert program_of(model, 60).config.max_length == 60
    with pytest.raises(kl.TraceError, match="asks its cache for one length"):
        program_of(model, 70)


def test_logits_far_from_0_may_differ_by_their_rounding():
    model, generator = tiny.llama().bfloat16(), torch.Generator().manual_seed(0)

    def shift(_, inputs, logits):
        return (logits.float() - 150 + 0.1 * torch.randn(logits.shape, generator=generator)).bfloat16()

    model.lm_head.register_forward_hook(shift)
    assert not program_of(model, 64).decoder.reader.right_aligned


def test_logits_that_differ_for_one_token_alone_are_taken_for_rounding():
    """So they do when rounding sends that token to another expert."""
    model, outliers = tiny.llama(), []

    def flip(_, args, kwargs, result):
        if kwargs["input_ids"].shape[1] == 5 and not outliers:
            outliers.append(result.logits.neg_())

    model.register_forward_hook(flip, with_kwargs=True)
    assert not program_of(model, 64).decoder.reader.right_aligned and outliers


@pytest.mark.parametrize("rope", [LONGROPE, {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}])
def test_rotary_frequencies_that_follow_the_length_are_refused_past_their_threshold(rope):
    model = tiny.llama(rope_parameters=rope, max_position_embeddings=128 if rope["rope_type"] == "dynamic" else 256)
    with pytest.raises(kl.TraceError, match="change past 128 tokens"):
        program_of(model, 129)
    assert program_of(model).config.max_length == 128


@pytest.mark.parametrize(
    ("build", "length"),
    [
        (gpt2, 1024),
        (lambda: tiny.llama(max_position_embeddings=100), 100),
        (lambda: tiny.llama(max_position_embeddings=131072), 4096),
        (tiny.mamba2, 4096),
    ],
)
def test_the_default_length_follows_the_model(build, length):
    assert program_of(build()).config.max_length == length


@both_backends
@pytest.mark.slow
def test_learned_positions_compile_by_default_and_generate_up_to_the_last(backend):
    model = gpt2(n_positions=40).to(device_of(backend)).eval()
    with kl.compile_causal_lm(model, max_batch=2, backends=backend, optimize=backend != "reference") as llm:
        assert_generates_alike(llm, model, tiny.prompts(37), 3)
        with pytest.raises(kl.InputError, match="exceed max_length=40"):
            llm.generate(tiny.prompts(37), 4)


@both_backends
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gpt_bigcode", {}),
        ("gptj", {"rotary_dim": 8}),
        ("codegen", {"rotary_dim": 8}),
        ("opt", {"ffn_dim": 8}),
    ],
)
def test_a_length_past_a_table_of_positions_is_refused(kind, options, backend):
    model = tiny.from_config(kind, num_attention_heads=4, max_position_embeddings=32, **options).to(device_of(backend))
    for max_length in (33, 4096):
        with pytest.raises(kl.UsageError, match=f"max_length={max_length} is more than the 32 positions"):
            kl.compile_causal_lm(model.eval(), max_length=max_length, backends=backend)


def test_computed_positions_may_pass_the_declared_ones(tmp_path):
    model = tiny.llama(max_position_embeddings=8)
    assert_generates_alike(uncompiled(model, tmp_path), model, tiny.prompts(16), 3)
