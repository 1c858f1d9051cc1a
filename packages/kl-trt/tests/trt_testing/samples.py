"""Small graphs, one for each thing that a TensorRT parser would get wrong or refuse."""

import numpy as np

from kl_core import shape_at

SAMPLES = {
    "reductions": """(float[n,6] x) => (float[n] a, float[1,6] b, float c, float[n,6] d, float[n,1] e) {
        last = Constant<value_ints=[-1]>()
        first = Constant<value_int=0>()
        listed = Reshape(first, last)
        a = ReduceMean<keepdims=0>(x, last)
        b = ReduceMax(x, listed)
        c = ReduceSum<keepdims=0>(x)
        d = ReduceMin<noop_with_empty_axes=1>(x)
        e = ReduceSum(x, last)
    }""",
    "half_sums": """(float16[n,6] x, float16[6,3] w) => (float16[n,1] a, float16[n,3] b) <int64[1] last = {1}> {
        a = ReduceSum(x, last)
        b = MatMul(x, w)
    }""",
    # Float32 adds these integers exactly. Halfway through, each sum is past the largest float16.
    "cancelling_halves": """(float16[n,4096] x, float16[2048,8] w) => (float16[n,8] y) <float wide = {32}> {
        scale = Cast<to=10>(wide)
        size = Abs(x)
        whole = Ceil(size)
        large = Mul(whole, scale)
        weight = Abs(w)
        up = Ceil(weight)
        down = Neg(up)
        both = Concat<axis=0>(up, down)
        product = MatMul(large, both)
        y = Neg(product)
    }""",
    # The root of a negative number is NaN.
    "nan_in_extremes": """(float[n,1,4,2] x, float[n,1,4,2] other) => (float[n,1,4,2] a, float[n,1,4,2] b,
        float[n,1,4,2] c, float[n,1,4,2] d, float[n,1,4] e, float16[n,1,4,1] f)
        <int64[1] last = {3}, float low = {0.5}, float high = {1}> {
        root = Sqrt(x)
        a = Max(root, other)
        b = Min(other, root)
        c = Relu(root)
        d = Clip(root, low, high)
        e = ReduceMax<keepdims=0>(root, last)
        narrow = Cast<to=10>(root)
        f = ReduceMin(narrow, last)
    }""",
    "infinities": """(float[n,4] x) => (float[n,4] a, float16[n,4] b, bool[n,4] c, float[n,4] d, float[n,4] e)
        <float zero = {0}, float low = {-inf}, float[1,1] high = {inf}, float[4] row = {-inf, -inf, -inf, -inf}> {
        negative = Less(x, zero)
        a = Where(negative, low, x)
        narrow = Cast<to=10>(x)
        top = Cast<to=10>(high)
        b = Where(negative, top, narrow)
        c = Equal(a, low)
        d = Clip(x, low, zero)
        e = Where(negative, row, x)
    }""",
    "part_of_a_shape": """(float[2,n,3] x) => (float[n,3] y) {
        tail = Shape<start=1>(x)
        y = ConstantOfShape<value=float[1] {2.5}>(tail)
    }""",
    "uneven_split": """(float[n,7] x) => (float[n,3] a, float[n,1] c, float[n,7] y) {
        a, b, c = Split<axis=-1, num_outputs=3>(x)
        top, bottom = Split<num_outputs=2>(x)
        y = Concat<axis=0>(bottom, top)
    }""",
    "one_axis": """(float[n] x) => (float[n] y, int32 at, float[1] top) <int64[1] k = {1}> {
        y = Softmax(x)
        best = ArgMax<keepdims=0>(x)
        at = Cast<to=6>(best)
        top, places = TopK(x, k)
    }""",
    "log_sum_exp": "(float[n,3] x) => (float[n] y) <int64[1] last = {1}> { y = ReduceLogSumExp<keepdims=0>(x, last) }",
    "triangle": """(float[n,4] x) => (float[n,4] y, bool[n,4] mask) <float zero = {0}> {
        y = Trilu(x)
        positive = Greater(x, zero)
        mask = Trilu<upper=0>(positive)
    }""",
    "cast_like": "(int32[n] x, float[n] like) => (float[n] y) { y = CastLike(x, like) }",
    "norms": """(float[n,2,4] x) => (float[n,2,4] a, float[n,2,4] b)
        <float[2] scale = {2, 3}, float[2] bias = {1, -1}, float[4] gain = {1, 2, 3, 4}> {
        a = InstanceNormalization(x, scale, bias)
        b, mean, spread = LayerNormalization(x, gain, gain)
    }""",
    "indices": """(float[n,4] x) => (int32[n] y) {
        best = ArgMax<axis=1, keepdims=0>(x)
        twice = Add(best, best)
        y = Cast<to=6>(twice)
    }""",
    "uint8": """(uint8[n,2] x, int32[n,2] wide) => (uint8[2,n] a, bool[n,2] b, uint8[n,2] c) <uint8[2] k = {200, 7}> {
        sum = Add(x, k)
        difference = Sub(k, sum)
        a = Transpose(difference)
        b = Greater(sum, x)
        c = Cast<to=2>(wide)
    }""",
}


def inputs_for(bundle, size):
    random, arrays = np.random.default_rng(size), []
    for tensor in bundle.manifest.signature.inputs:
        shape = shape_at(tensor.shape, {"n": size})
        data = random.normal(size=shape) if "float" in tensor.dtype else random.integers(-999, 999, shape)
        arrays.append(data.astype(tensor.dtype))
    return arrays
