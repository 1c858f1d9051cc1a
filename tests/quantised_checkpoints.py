"""Writes tiny checkpoints in the quantised formats, from random codes.

Each format is a function from a layer's sizes to its stored tensors, and to the matrix that those stand for.
"""

import json

import torch
from safetensors.torch import load_file, save_file

GROUP = 32


def packed(codes, bits, order=None):
    """Each run of `32 // bits` codes along the last axis as one int32. `order` lists which code fills each field."""
    runs = codes.unflatten(-1, (-1, 32 // bits))
    fields = range(32 // bits) if order is None else order
    return sum(runs[..., code].long() << (bits * field) for field, code in enumerate(fields)).to(torch.int32)


def _random_groups(outputs, inputs, bits, *, symmetric):
    codes = torch.randint(0, 2**bits, (outputs, inputs))
    zeros = torch.randint(0, 2**bits, (outputs, inputs // GROUP))
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    return codes, zeros, ((torch.rand(zeros.shape) + 0.5) * 0.3 / 2**bits).half()


def gptq(bits=4, *, symmetric=True, activation_order=False, version=1):
    def layer(outputs, inputs):
        codes, zeros, scales = _random_groups(outputs, inputs, bits, symmetric=symmetric)
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        groups = (order if activation_order else torch.arange(inputs)) // GROUP
        words = packed(zeros.T, bits)
        if version == 1:
            words -= packed(torch.ones_like(zeros.T), bits)
        stored = {"qweight": packed(codes, bits).T, "qzeros": words, "scales": scales.T, "g_idx": groups.int()}
        return stored | {"bias": torch.zeros(outputs).half()}, (codes - zeros[:, groups]) * scales[:, groups]

    settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": symmetric}
    return layer, settings | {"desc_act": activation_order, "checkpoint_format": "gptq_v2" if version == 2 else "gptq"}


def awq():
    def layer(outputs, inputs):
        codes, zeros, scales = _random_groups(outputs, inputs, 4, symmetric=False)
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        stored = {"qweight": packed(codes.T, 4, order), "qzeros": packed(zeros.T, 4, order), "scales": scales.T}
        return stored, (codes - zeros.repeat_interleave(GROUP, 1)) * scales.repeat_interleave(GROUP, 1)

    return layer, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}


def float8(block=(128, 128)):
    def layer(outputs, inputs):
        codes = (torch.randn(outputs, inputs) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        if block is None:
            scale = torch.tensor(1e-3)
            return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}, codes.float() * scale
        scales = (torch.rand(-(-outputs // block[0]), -(-inputs // block[1])) + 0.5) / 1000
        spread = torch.kron(scales, torch.ones(block))[:outputs, :inputs]
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    return layer, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "format": layout}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return settings | {"config_groups": groups, "ignore": ["lm_head"]}


def compressed_words(bits=4, *, symmetric=True):
    def layer(outputs, inputs):
        codes, zeros, scales = _random_groups(outputs, inputs, bits, symmetric=symmetric)
        stored = {"weight_packed": packed(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor([outputs, inputs])
        if not symmetric:
            stored["weight_zero_point"] = packed(zeros.T, bits).T
        return stored, (codes - zeros.repeat_interleave(GROUP, 1)) * scales.repeat_interleave(GROUP, 1)

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": GROUP}
    return layer, _compressed("pack-quantized", **weights)


def compressed_bytes(kind):
    def layer(outputs, inputs):
        codes = torch.randint(-128, 128, (outputs, inputs)).to(torch.int8 if kind == "int" else torch.float8_e4m3fn)
        scales = ((torch.rand(outputs, 1) + 0.5) / 800).half()
        return {"weight": codes, "weight_scale": scales}, codes.half() * scales

    return layer, _compressed(f"{kind}-quantized", num_bits=8, type=kind, symmetric=True, strategy="channel")


FORMATS = {
    "gptq": gptq(),
    "awq": awq(),
    "float8 by blocks": float8(),
    "compressed int4": compressed_words(symmetric=False),
    "gptq in activation order": gptq(symmetric=False, activation_order=True),
    "gptq 8 bits": gptq(8, symmetric=False, version=2),
    "gptq 2 bits": gptq(2, symmetric=False),
    "float8 by tensor": float8(None),
    "compressed int8 in words": compressed_words(8),
    "compressed int8": compressed_bytes("int"),
    "compressed float8": compressed_bytes("float"),
}


def save_quantised(model, form, folder):
    """Write `folder/quantised`, and `folder/plain` with the weights that it stands for."""
    make_layer, settings = form
    for name in ("quantised", "plain"):
        model.save_pretrained(folder / name)
    plain = load_file(folder / "plain/model.safetensors")
    quantised = dict(plain)
    for name, weight in list(plain.items()):
        if name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
            stored, matrix = make_layer(*quantised.pop(name).shape)
            plain[name] = matrix.to(weight.dtype)
            for part, tensor in stored.items():
                quantised.setdefault(name.removesuffix("weight") + part, tensor.contiguous())
    for name, tensors in (("quantised", quantised), ("plain", plain)):
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / name / "new", {"format": "pt"})
        (folder / name / "new").replace(folder / name / "model.safetensors")
    set_quantisation(folder / "quantised", settings)
    return folder / "quantised", folder / "plain"


def set_quantisation(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
