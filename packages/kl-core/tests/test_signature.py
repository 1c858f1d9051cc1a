import dataclasses

import pytest

import handmade
from kl_core import Domain, Expr, InputError, TensorInfo, Tree, arch_fits

ONE_INPUT = handmade.manifest().signature
TWO_INPUTS = dataclasses.replace(
    ONE_INPUT,
    inputs=(*ONE_INPUT.inputs, TensorInfo("w", "weight", "float32", (handmade.N, Expr.of(4)))),
    args=Tree("tuple", children=(Tree("tensor", 0), Tree("tensor", 1))),
)


def test_sizes_are_read_from_the_inputs():
    assert TWO_INPUTS.solve(["float32"] * 2, [(7,), (7, 4)]) == {"n": 7}


@pytest.mark.parametrize(
    ("dtype", "shapes", "message"),
    [
        ("int8", [(7,), (7, 4)], r"'weight': expected dtype float32, got int8"),
        ("float32", [(7,), (7,)], r"'weight': expected rank 2.*got rank 1"),
        ("float32", [(7,), (8, 4)], r"'weight': expected shape \(n, 4\), got \(8, 4\)\. Axis 0 of 'x' makes n 7"),
        ("float32", [(7,), (7, 5)], r"(?s)Axis 1 was compiled as fixed.*\{1: torch\.export\.Dim"),
        ("float32", [(4097,), (4097, 4)], r"n is 4097, outside the compiled range 1\.\.4096"),
        ("float32", [(0,), (0, 4)], r"n is 0, outside"),
        ("float32", [(13,), (13, 4)], r"the code at model\.py:7 needs n != 13"),
    ],
)
def test_an_input_that_does_not_fit_is_named(dtype, shapes, message):
    with pytest.raises(InputError, match=message):
        TWO_INPUTS.solve(["float32", dtype], shapes)


@pytest.mark.parametrize(
    ("inputs", "kwargs", "message"),
    [
        (("x", "y"), {"gain": 0.5}, "inputs: expected 1 item, got 2"),
        (("x",), {}, r"kwargs: expected the keys \['gain'\]"),
        (("x",), {"gain": 0.25}, r"was 0\.5 when the model was compiled, but 0\.25 came"),
    ],
)
def test_arguments_must_be_nested_as_the_example_was(inputs, kwargs, message):
    assert ONE_INPUT.flatten("x", {"gain": 0.5}) == ["x"]
    with pytest.raises(InputError, match=message):
        ONE_INPUT.flatten(inputs, kwargs)


def test_results_are_nested_as_the_module_nested_them():
    pair = Tree("namedtuple", children=(Tree("tensor", 1), Tree("input", 0)), keys=("new", "old"))
    tree = Tree(
        "record", children=(pair, Tree("list", children=(Tree("constant"), Tree("tensor", 0)))), keys=("a", "b")
    )
    built = tree.build(["first", "second"], ["given"])
    assert built == {"a": ("second", "given"), "b": [None, "first"]}
    assert built.a.old == "given"


def test_corners_lie_inside_the_domain():
    assert handmade.DOMAIN.corners() == [{"n": 1}, {"n": 4096}]
    assert Domain().corners() == [{}]


def test_which_cubins_run_on_which_gpu():
    archs = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_103"]
    across = [(built, gpu) for built in archs for gpu in archs if built != gpu and arch_fits(built, gpu)]
    assert across == [("sm_80", "sm_86")]
