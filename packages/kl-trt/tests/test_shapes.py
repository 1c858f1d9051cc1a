"""Output shapes, workspace bounds and profiles."""

import itertools
import math

import pytest
from trt_testing.graphs import bundle_of, setting
from trt_testing.plugin_host import Host

import kl_core
from kl_core import Buffer, BuildError, Condition, Domain, Expr, SizeSource, Symbol
from kl_trt._api import APIS, V2
from kl_trt._layers import Layer, Ports
from kl_trt._library import build_plugin, plugin_source
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.profile import EngineProfile, main_profile, profile_around

call, N, M = Expr.call, Expr.of("n"), Expr.of("m")
DOMAIN = Domain((Symbol("n", 1, 40), Symbol("m", 2, 9)))
SIZES = [{"n": n, "m": m} for n in range(1, 41) for m in range(2, 10)]
DIMS = [
    *(call(op, N, M) for op in ("add", "sub", "mul", "floordiv", "mod", "min", "max", "eq", "ne", "lt", "le")),
    call("mod", call("sub", 3, N), M),
    call("sub", 0, call("floordiv", call("sub", 0, N), 8)),
    call("and", call("mod", N, 3), call("mod", M, 2)),
    call("or", call("mod", N, 3), call("not", call("mod", M, 2))),
    call("select", call("mod", N, 4), M, call("mul", N, 7)),
    call("next_power_of_2", call("sub", N, 1)),
    call("pow", M, 3),
    call("pow", 2, M),
    *(call(op, call("truediv", call("sub", N, 9), call("to_float", M))) for op in ("floor", "ceil", "trunc")),
    call("ceil", call("truediv", N, 8.0)),
    Expr.of(12),
]


def layer_with(dims):
    """It reads n from a dimension that is 3 * n + 2."""
    source = Buffer("x", "float32", (call("add", call("mul", N, 3), 2), M), 0, None)
    outputs = [Buffer(f"y{at}", "float32", (dim,), None, at) for at, dim in enumerate(dims)]
    sources = (SizeSource("n", 0, 0, 3, 2), SizeSource("m", 0, 1))
    return Layer(Ports("scale", "Scale", "", (source, *outputs), (), DOMAIN, sources), None, (-1,) * len(dims))


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_tensorrt_computes_the_dimensions_that_python_does(api, tmp_path):
    layers = [layer_with(DIMS)]
    host = Host(build_plugin(layers, api, tmp_path, tmp_path)[0], api.name)
    _, plugin = host.create("Scale", {"plugin_version": "1", "plugin_namespace": plugin_source(layers, api)[1]})
    for sizes in SIZES[::7]:
        found = host.output_shapes(plugin, [(3 * sizes["n"] + 2, sizes["m"])])
        assert found == [(dim.integer(sizes),) for dim in DIMS], sizes


@pytest.mark.parametrize("dim", [call("bit_xor", N, M), call("floor", call("sqrt", N)), call("mul", N, 2**40)], ids=str)
def test_a_dimension_that_tensorrt_cannot_compute_is_refused(dim):
    with pytest.raises(BuildError, match="Kernel 'scale' writes 'y0', whose shape"):
        plugin_source([layer_with([dim])], V2)


@pytest.mark.parametrize("expr", [*DIMS, call("bit_xor", N, M), call("mul", call("sub", 20, N), M)], ids=str)
def test_a_bound_holds_for_all_smaller_sizes(expr):
    bound = upper_bound(expr, DOMAIN)
    values = {tuple(sizes.values()): expr.integer(sizes) for sizes in SIZES}
    for sizes in SIZES[::5]:
        inside = (value for (n, m), value in values.items() if n <= sizes["n"] and m <= sizes["m"])
        assert bound.integer(sizes) >= max(inside)


def test_the_bound_on_a_grid_is_tight():
    expr = call("mul", call("mul", call("floordiv", call("add", N, 7), 8), M), 256)
    assert upper_bound(expr, DOMAIN) == expr


def test_libraries_that_differ_have_their_own_namespaces():
    namespaces = [plugin_source([layer_with([dim])], api)[1] for dim in DIMS[:2] for api in APIS.values()]
    assert len(set(namespaces)) == 4


def domain_with(*conditions, high=4096):
    return Domain((Symbol("n", 1, high), Symbol("m", 1, high)), tuple(Condition(c, "model.py:1") for c in conditions))


def test_a_profile_spans_the_declared_ranges():
    example = {"n": 8, "m": 24}
    profile = main_profile(domain_with(), example, [((N, M), 4)], 1 << 30)
    assert profile == EngineProfile({"n": 1, "m": 1}, example, {"n": 4096, "m": 4096})
    assert EngineProfile.from_json(profile.to_json()) == profile


def test_a_profile_s_corners_meet_the_conditions():
    domain = domain_with(call("eq", call("mod", N, 24), 0), call("lt", 32, M), call("le", M, 64))
    profile = main_profile(domain, {"n": 48, "m": 40}, [], 1 << 30)
    assert (profile.low, profile.high) == ({"n": 24, "m": 33}, {"n": 4080, "m": 64})


def test_huge_maxima_are_cut_evenly_but_never_below_the_example():
    domain = domain_with(high=2**62)
    assert main_profile(domain, {"n": 8, "m": 8}, [((N, M), 4)], 1 << 30).high == {"n": 2**14, "m": 2**14}
    assert main_profile(domain, {"n": 8, "m": 8}, [((N, M), 4)], 1).high == {"n": 8, "m": 8}
    assert math.prod(main_profile(domain, {"n": 8, "m": 8}, [((N, M), 1)], 1 << 60).high.values()) < 2**31


def test_any_valid_sizes_get_a_profile_with_valid_corners():
    domain = domain_with(call("le", call("mul", N, M), 600), call("ne", call("mod", N, 4), 1), high=100)
    points = [{"n": n, "m": m} for n, m in itertools.product(range(1, 101, 3), repeat=2)]
    for sizes in (sizes for sizes in points if domain.violation(sizes) is None):
        profile = profile_around(domain, sizes, [])
        assert profile.covers(sizes)
        assert [domain.violation(corner) for corner in (profile.low, profile.best, profile.high)] == [None] * 3


def test_nearby_sizes_share_a_profile():
    assert len({profile_around(domain_with(), {"n": n, "m": 3}, []).to_json() for n in range(513, 1025, 37)}) == 1


def test_an_intermediate_limits_the_profile(tmp_path, monkeypatch):
    text = "(float[n,1] x) => (float y) { t = Transpose(x)\n square = Mul(x, t)\n y = ReduceMax<keepdims=0>(square) }"
    monkeypatch.setenv("KERNEL_LENS_TRT_TENSOR_MIB", "1")
    assert EngineProfile.from_json(setting(bundle_of(text, tmp_path, high=2**20), "v3", "profile")).high == {"n": 320}
    monkeypatch.setenv("KERNEL_LENS_TRT_TENSOR_MIB", "lots")
    with pytest.raises(kl_core.BuildError, match="KERNEL_LENS_TRT_TENSOR_MIB is 'lots'"):
        bundle_of(text, tmp_path)
