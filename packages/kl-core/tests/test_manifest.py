import contextlib
import hashlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import handmade
from kl_core import Assumption, Bundle, BundleError, KernelLensError, KernelSpec, Manifest

STORED = Path(__file__).parent / "format-1"
TEXT = (STORED.with_name("format-3") / "manifest.json").read_text()


def signed(document):
    """The text of a manifest whose checksum is right, computed as docs/bundle-format.md describes."""
    body = {key: value for key, value in document.items() if key not in ("format_version", "sha256")}
    checksum = hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    return json.dumps({**document, "sha256": checksum})


def places(node, path=()):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield (*path, key)
        yield from places(node[key], (*path, key))


def at(node, path):
    for key in path:
        node = node[key]
    return node


PLACES = list(places(json.loads(TEXT)))
VALUES = st.sampled_from(PLACES).map(lambda path: at(json.loads(TEXT), path)) | st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["add", "float"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def test_the_stored_bundle_of_format_1_opens():
    """Every release must pass this with the stored files as they are."""
    manifest = Bundle.open(STORED).manifest
    assert (manifest.name, manifest.archs, list(manifest.backends)) == ("sample", ("sm_90",), ["onnx"])
    assert manifest.signature.solve(["float32"], [(300,)]) == {"n": 300}
    assert manifest.kernel("Scale").select("sm_90", {"n": 300}).grid[0].evaluate({"n": 300}) == 3


def test_the_stored_bundle_of_format_2_opens():
    manifest = Bundle.open(STORED.with_name("format-2")).manifest
    assert manifest.launches == Bundle.open(STORED).manifest.launches
    assert manifest.methods == ["first", "second"]
    assert [launch.lines for launch in manifest.generated] == [("model.py:7", "model.py:8")]


def test_the_stored_bundle_of_format_3_opens():
    manifest = Bundle.open(STORED.with_name("format-3")).manifest
    assert manifest.signature.assumptions == (Assumption("layout", (0,), "model.py:5"),)
    assert Bundle.open(STORED.with_name("format-2")).manifest.signature.assumptions == ()


@pytest.mark.parametrize("name", handmade.AWKWARD_NAMES, ids=range(len(handmade.AWKWARD_NAMES)))
def test_json_gives_back_what_went_in(name):
    assert Manifest.from_json(handmade.manifest(name).to_json()) == handmade.manifest(name)
    assert KernelSpec.from_json(handmade.spec(name).to_json()) == handmade.spec(name)


def test_a_newer_format_is_refused_whatever_it_holds():
    with pytest.raises(BundleError, match=r"(?s)format is version 4.*Upgrade"):
        Manifest.from_json('{"format_version": 4, "anything": []}')
    with pytest.raises(BundleError, match=r"(?s)schema version 2.*Upgrade"):
        KernelSpec.from_json('{"schema_version": 2}')


@pytest.mark.parametrize("path", ["../x", "/etc/x", "a/../../x", "a//b", "a b", "a\n", "", ".", "é", "a/" * 8 + "a"])
@pytest.mark.parametrize("role", ["file", "library", "backend"])
def test_a_path_cannot_leave_the_bundle(path, role):
    document = json.loads(TEXT)
    if role == "file":
        document["files"][path] = document["files"]["model.onnx"]
    elif role == "library":
        document["backends"]["onnx"]["libraries"] = [path]
    else:
        document["backends"][path] = {}
    with pytest.raises(BundleError, match="not a plain path inside the bundle"):
        Manifest.from_json(signed(document))


@pytest.mark.parametrize("depth", [100, 900, 1_000_000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(BundleError, match="nests deeper than the limit of 100"):
        Manifest.from_json(f'{{"format_version": 1, "name": {"[" * depth}{"]" * depth}}}')


def test_an_error_says_where():
    document = json.loads(TEXT)
    document["kernels"][0]["variants"][0]["binary"]["threads"] = "128"
    with pytest.raises(BundleError, match=r"at kernels\[0\]\.variants\[0\]\.binary\.threads, expected int, found str"):
        Manifest.from_json(signed(document))


def read_and_use(document):
    """Gives the manifest, or None after one of our errors. Any other error fails the test."""
    try:
        manifest = Manifest.from_json(signed(document))
    except BundleError as error:
        assert error.remedy
        return None
    assert Manifest.from_json(manifest.to_json()).to_json() == manifest.to_json()
    with contextlib.suppress(KernelLensError):
        Bundle(STORED, manifest).require_device("sm_90", 13000)
        sizes = manifest.signature.solve(["float32"], [(80,)])
        for kernel in manifest.kernels:
            kernel.select("sm_90", sizes)
    return manifest


@pytest.mark.parametrize("value", [None, True, -1, 2**64, 0.5, "?", [], [[]], {}], ids=repr)
@pytest.mark.slow(keep_every=3)
def test_each_field_takes_a_wrong_value_with_our_error(value):
    refused = 0
    for *parent, key in PLACES:
        document = json.loads(TEXT)
        at(document, parent)[key] = value
        refused += read_and_use(document) is None
    assert refused > len(PLACES) / 2


@settings(max_examples=500)
@given(st.sampled_from(PLACES), st.sampled_from(["replace", "delete", "insert"]), VALUES)
def test_a_mutated_manifest_gives_only_our_errors(place, change, value):
    document = json.loads(TEXT)
    parent, key = at(document, place[:-1]), place[-1]
    if change == "replace":
        parent[key] = value
    elif change == "delete":
        del parent[key]
    elif isinstance(parent, list):
        parent.insert(key, value)
    else:
        parent["new"] = value
    read_and_use(document)


@settings(max_examples=300)
@given(st.integers(0, len(TEXT)), st.integers(0, 3), st.binary(max_size=3))
def test_changed_bytes_never_give_another_manifest(start, length, replacement):
    data = TEXT.encode()
    with contextlib.suppress(BundleError):
        assert Manifest.from_json(data[:start] + replacement + data[start + length :]) == Manifest.from_json(TEXT)


def test_graphs_that_disagree_on_the_state_are_refused():
    document = json.loads(TEXT)
    document["more_graphs"][0]["signature"]["states"][0]["dtype"] = "int32"
    with pytest.raises(BundleError, match="other states"):
        Manifest.from_json(signed(document))
