"""The elementwise operations and the folds of the generator's language."""

from __future__ import annotations

import enum


class Op(enum.StrEnum):
    """An operation on single elements. `writer` has the Triton source of each."""

    # Arithmetic. `FAST_DIV` and `FAST_EXP` may be wrong in the last bits.
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()
    FAST_DIV = enum.auto()
    FMA = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    FAST_EXP = enum.auto()
    CEIL = enum.auto()
    FLOOR = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    ERFCX = enum.auto()

    # Arithmetic on integers. A `QUOTIENT` is rounded towards zero, and a `REMAINDER` has the dividend's sign.
    QUOTIENT = enum.auto()
    REMAINDER = enum.auto()
    INTEGER_POWER = enum.auto()

    # Logic, on booleans or on the bits of integers.
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    NOT = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()
    PICK_BITS = enum.auto()  # Rotates an int16 to the right, and then applies an AND and an XOR: see `PICK_BITS_PTX`.

    # Comparisons, and the choice between two values.
    EQ = enum.auto()
    NE = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    WHERE = enum.auto()

    # Changes of type.
    CAST = enum.auto()
    BITCAST = enum.auto()

    # The functions in `LIBDEVICE`.
    ACOS = enum.auto()
    ACOSH = enum.auto()
    ASIN = enum.auto()
    ASINH = enum.auto()
    ATAN = enum.auto()
    ATAN2 = enum.auto()
    ATANH = enum.auto()
    COPYSIGN = enum.auto()
    COS = enum.auto()
    COSH = enum.auto()
    ERF = enum.auto()
    ERFC = enum.auto()
    ERFINV = enum.auto()
    EXP = enum.auto()
    EXP2 = enum.auto()
    EXPM1 = enum.auto()
    FMOD = enum.auto()
    HYPOT = enum.auto()
    LGAMMA = enum.auto()
    LOG = enum.auto()
    LOG10 = enum.auto()
    LOG1P = enum.auto()
    LOG2 = enum.auto()
    NEXTAFTER = enum.auto()
    POW = enum.auto()
    RINT = enum.auto()
    RSQRT = enum.auto()
    SIN = enum.auto()
    SINH = enum.auto()
    TAN = enum.auto()
    TANH = enum.auto()
    TRUNC = enum.auto()


COMPARISONS = frozenset({Op.EQ, Op.NE, Op.LT, Op.LE})
LIBDEVICE = (
    Op.ACOS,
    Op.ACOSH,
    Op.ASIN,
    Op.ASINH,
    Op.ATAN,
    Op.ATAN2,
    Op.ATANH,
    Op.COPYSIGN,
    Op.COS,
    Op.COSH,
    Op.ERF,
    Op.ERFC,
    Op.ERFINV,
    Op.EXP,
    Op.EXP2,
    Op.EXPM1,
    Op.FMOD,
    Op.HYPOT,
    Op.LGAMMA,
    Op.LOG,
    Op.LOG10,
    Op.LOG1P,
    Op.LOG2,
    Op.NEXTAFTER,
    Op.POW,
    Op.RINT,
    Op.RSQRT,
    Op.SIN,
    Op.SINH,
    Op.TAN,
    Op.TANH,
    Op.TRUNC,
)
"""The operations that are computed by the function of the same name in CUDA's libdevice."""


class Fold(enum.StrEnum):
    """How a reduction, a scan or an atomic store combines values. Only scans use `LOGSUMEXP`."""

    SUM = enum.auto()
    PROD = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    LOGSUMEXP = enum.auto()
