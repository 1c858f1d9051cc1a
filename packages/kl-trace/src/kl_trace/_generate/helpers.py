"""The Triton functions that generated kernels call, as source."""

from __future__ import annotations

import re

import torch

from kl_trace._compat.interpreter import PICK_BITS_PTX

# The bits of the least float32 that this PyTorch rounds to the second float8_e8m0fnu.
_LEAST_ROUNDED_UP = 0x400001 if torch.tensor(1.25 * 2**-127).to(torch.float8_e8m0fnu).view(torch.uint8) else 0x600000

_HELPERS = {
    "round_to_tf32": (
        "def round_to_tf32(x):\n"
        "    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000\n"
        "    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)\n"
    ),
    "log_add_exp": (
        "def log_add_exp(a, b):\n"
        "    low = tl.minimum(a, b, tl.PropagateNan.ALL)\n"
        "    high = tl.maximum(a, b, tl.PropagateNan.ALL)\n"
        '    same_infinity = (low == high) & (tl.abs(low) == float("inf"))\n'
        "    return tl.where(same_infinity, low, high + libdevice.log1p(libdevice.exp(low - high)))\n"
    ),
    # A float8_e4m3fn has the bits of a float16 that is 256 times smaller.
    "from_e4m3": (
        "def from_e4m3(byte):\n"
        "    bits = byte.to(tl.uint16)\n"
        "    scaled = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)\n"
        '    return tl.where(bits & 0x7F == 0x7F, float("nan"), scaled.to(tl.float32) * 256)\n'
    ),
    # Below 2^-6 a sum with 2^14 rounds to the type's subnormal numbers. Like the GPU's conversion, this saturates.
    "to_e4m3": (
        "def to_e4m3(x):\n"
        "    size = tl.minimum(tl.abs(x), 448.0)\n"
        "    bits = size.to(tl.uint32, bitcast=True)\n"
        "    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20).to(tl.int32) - 960\n"
        "    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15\n"
        "    rest = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)\n"
        "    return (x.to(tl.int32, bitcast=True) >> 24 & 0x80 | rest).to(tl.uint8)\n"
    ),
    # A float8_e8m0fnu is the exponent of a float32. 0 stands for 2^-127, which is subnormal, and 255 for NaN.
    "from_e8m0": (
        "def from_e8m0(byte):\n"
        "    bits = byte.to(tl.int32)\n"
        "    fraction = tl.where((bits == 0) | (bits == 255), 0x400000, 0)\n"
        "    return (bits << 23 | fraction).to(tl.float32, bitcast=True)\n"
    ),
    "to_e8m0": (
        "def to_e8m0(x):\n"
        "    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF\n"
        f"    rounds_up = (bits & 0x400000 != 0) & (bits >= {_LEAST_ROUNDED_UP}) & (bits < 0x7F800000)\n"
        "    return ((bits >> 23) + rounds_up.to(tl.int32)).to(tl.uint8)\n"
    ),
    "pick_bits": (
        "def pick_bits(word, shift, mask, flips):\n"
        f"    code: tl.constexpr = {PICK_BITS_PTX!r}\n"
        '    return tl.inline_asm_elementwise(code, "=r,r,r,r,r", [word, shift, mask, flips], tl.int16, True, 2)\n'
    ),
    "pick_bits_singly": (
        "def pick_bits_singly(word, shift, mask, flips):\n"
        "    moved = (word.to(tl.int32) & 0xFFFF) << 8 >> (shift.to(tl.int32) - 24)\n"
        "    return (moved & 0xFFFF).to(tl.int16) & mask ^ flips\n"
    ),
    "greater": "def greater(a, b):\n    return tl.maximum(a, b)\n",
    "multiply": "def multiply(a, b):\n    return tl.mul(a, b, sanitize_overflow=False)\n",
    # Triton takes 16 consecutive numbers, divided by 16, for one number. That is wrong below 0, so no sign is divided.
    "quotient": (
        "def quotient(a, b):\n"
        "    whole = (magnitude(a) // magnitude(b)).to(a.dtype)\n"
        "    return tl.where((a < 0) == (b < 0), whole, tl.sub(0, whole, sanitize_overflow=False))\n"
    ),
    "remainder": (
        "def remainder(a, b):\n"
        "    rest = (magnitude(a) % magnitude(b)).to(a.dtype)\n"
        "    return tl.where(a < 0, -rest, rest)\n"
    ),
    "magnitude": (
        "def magnitude(a):\n    return tl.abs(a).to(tl.uint64 if a.dtype.primitive_bitwidth == 64 else tl.uint32)\n"
    ),
    "integer_power": (
        "def integer_power(base, exponent):\n"
        "    base, exponent = tl.broadcast(base, exponent)\n"
        "    result = base * 0 + 1\n"
        "    for _ in range(base.dtype.primitive_bitwidth - 1):\n"
        "        result = tl.where(exponent & 1 == 1, multiply(result, base), result)\n"
        "        base = multiply(base, base)\n"
        "        exponent >>= 1\n"
        "    return result\n"
    ),
}


def helpers_of(code: str) -> list[str]:
    """The source of each helper that `code` needs, itself or through another helper."""
    texts = [code]
    for text in texts:
        for name, source in _HELPERS.items():
            if source not in texts and re.search(rf"\b{name}\b", text):
                texts.append(source)
    return texts[1:]
