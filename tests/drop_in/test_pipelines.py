"""Pipelines of three libraries work with one changed line."""

import copy

import pytest
import torch

import kernel_lens as kl
from comparing import assert_matches
from support import both_backends, device_of

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "sat", "ran", "on", "the", "mat"]
TEXTS = [["a cat", "the dog ran"], ["the cat sat on the mat", "a dog", "cat"], ["a cat sat", "dog", "a", "mat"]]


def tiny_bert(kind, folder):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "max_position_embeddings": 16}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=0.5, **sizes)
    kind(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


@both_backends
def test_a_sentence_transformer(backend, compiles, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(tiny_bert(transformers.BertModel, tmp_path), device=device_of(backend))
    expected = [model.encode(texts, convert_to_tensor=True) for texts in TEXTS]

    model[0].model = kl.jit(model[0].model, backends=backend)

    assert_matches([model.encode(texts, convert_to_tensor=True) for texts in TEXTS], expected)
    assert len(compiles) == 2


@both_backends
def test_a_transformers_pipeline(backend, compiles, tmp_path):
    folder = tiny_bert(transformers.BertForSequenceClassification, tmp_path)
    pipe = transformers.pipeline("text-classification", folder, device=device_of(backend))
    expected = pipe(TEXTS[1] + TEXTS[0])

    pipe.model = kl.jit(pipe.model, backends=backend)

    assert pipe(TEXTS[1] + TEXTS[0]) == [one | {"score": pytest.approx(one["score"], abs=1e-5)} for one in expected]
    assert len(compiles) == 2


@both_backends
def test_a_diffusers_pipeline_follows_its_adapters(backend, compiles):
    diffusers, _ = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    device = device_of(backend)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=0, axes_dims_rope=(4, 6, 6), **sizes
    )
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer.eval(), **absent)
    pipe.to(device).set_progress_bar_config(disable=True)
    eager = copy.deepcopy(pipe)
    inputs = {"prompt_embeds": (1, 3, 8), "pooled_prompt_embeds": (1, 8), "latents": (1, 4, 4)}
    inputs = {name: torch.randn(shape, device=device) for name, shape in inputs.items()}
    images = []

    def step(change, count):
        for one in (pipe, eager):
            change(one)
        found, expected = (
            one(**inputs, height=32, width=32, num_inference_steps=2, output_type="latent").images
            for one in (pipe, eager)
        )
        assert_matches(found, expected)
        assert len(compiles) == count and not any(torch.allclose(found, other, atol=1e-3) for other in images)
        images.append(found)

    def loading_an_adapter():
        layer = "transformer.transformer_blocks.0.attn.to_v"
        weights = {f"{layer}.lora_A.weight": torch.randn(2, 32), f"{layer}.lora_B.weight": torch.randn(32, 2)}
        return lambda one: (one.unload_lora_weights(), one.load_lora_weights(dict(weights), "style"))

    options = {"optimize": "auto"} if backend == "reference" else {}  # The interpreter is slow.
    pipe.transformer = kl.jit(pipe.transformer, backends=backend, **options)

    step(loading_an_adapter(), 1)
    step(loading_an_adapter(), 1)
    step(lambda one: one.set_adapters("style", 0.25), 2)
    step(lambda one: (one.fuse_lora(lora_scale=2.0), one.unload_lora_weights()), 3)
    load = loading_an_adapter()  # Merging it writes the weights through `.data`, and leaves no other trace.
    step(lambda one: (load(one), one.fuse_lora(lora_scale=2.0), one.unload_lora_weights()), 3)
