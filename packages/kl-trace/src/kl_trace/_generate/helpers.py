"""The Triton functions that generated kernels call, as source."""

from __future__ import annotations

import re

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
