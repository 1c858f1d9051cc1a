import dataclasses
import hashlib
import os

import pytest

import faults
import handmade
import kl_core
from kl_core import BackendError, Bundle, BundleError, Condition, Expr


def test_a_sealed_bundle_opens_from_any_path(tmp_path):
    sealed = handmade.seal(tmp_path / "here")
    moved = (tmp_path / "here").rename(tmp_path / "it's\nthere")
    assert Bundle.open(moved).manifest == sealed.manifest
    assert sealed.manifest.files[kl_core.WEIGHTS].sha256 == hashlib.sha256(b"weights").hexdigest()


@pytest.mark.parametrize("damage", faults.DAMAGE)
def test_damage_to_any_file_is_named(tmp_path, damage):
    handmade.seal(tmp_path, **handmade.two_methods())
    for name, data in faults.contents(tmp_path).items():
        damage(tmp_path / name)
        with pytest.raises(BundleError) as caught:
            Bundle.open(tmp_path)
        assert str(tmp_path / name) in caught.value.cause
        assert caught.value.remedy
        (tmp_path / name).write_bytes(data)


@pytest.mark.parametrize("offset", [0, (64 << 20) - 1, 64 << 20])
def test_each_block_of_a_large_file_is_checked(tmp_path, offset):
    assert len(handmade.seal(tmp_path, weights=bytes((64 << 20) + 1)).manifest.files[kl_core.WEIGHTS].crc32) == 2
    Bundle.open(tmp_path)
    with (tmp_path / kl_core.WEIGHTS).open("r+b") as file:
        file.seek(offset)
        file.write(b"\1")
    with pytest.raises(BundleError, match=r"weights\.bin does not match its checksum"):
        Bundle.open(tmp_path)


@pytest.mark.parametrize("name", [kl_core.MANIFEST, kl_core.WEIGHTS])
def test_a_pipe_in_place_of_a_file_does_not_hang(tmp_path, name):
    handmade.seal(tmp_path, weights=b"")
    (tmp_path / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(BundleError, match="not a regular file"):
        Bundle.open(tmp_path)


def test_a_manifest_past_the_size_limit_is_not_read(tmp_path):
    handmade.seal(tmp_path)
    os.truncate(tmp_path / kl_core.MANIFEST, 1 << 40)
    with pytest.raises(BundleError, match="limit of 64 MiB"):
        Bundle.open(tmp_path)


def test_what_could_not_be_opened_is_not_sealed(tmp_path):
    deep = handmade.N
    for _ in range(120):
        deep = Expr("add", (deep, handmade.ONE))
    domain = dataclasses.replace(handmade.DOMAIN, conditions=(Condition(deep, "model.py:1"),))
    signature = dataclasses.replace(handmade.manifest().signature, domain=domain)
    with pytest.raises(BundleError, match=r"does not fit the bundle format.*limit of 100"):
        handmade.seal(tmp_path, signature=signature)


def test_only_listed_files_and_built_backends_are_given(tmp_path):
    bundle = handmade.seal(tmp_path)
    with pytest.raises(BundleError, match=r"has no \.\./secret"):
        bundle.file("../secret")
    with pytest.raises(BackendError, match=r"backends=\['onnx', 'tensorrt'\]"):
        bundle.built("tensorrt")


def test_another_gpu_or_an_old_driver_is_refused(tmp_path):
    bundle = handmade.seal(tmp_path)
    bundle.require_device("sm_90", 12040)
    with pytest.raises(BundleError, match=r"(?s)this GPU is sm_100.*arch=\['sm_90', 'sm_100'\]"):
        bundle.require_device("sm_100", 13000)
    with pytest.raises(BundleError, match=r"(?s)CUDA 12\.4, and this one supports 12\.2.*Upgrade"):
        bundle.require_device("sm_90", 12020)


def test_a_graph_has_its_own_files_and_the_common_ones(tmp_path):
    first, second = handmade.seal(tmp_path, **handmade.two_methods()).graphs()
    for name, contents in [(kl_core.GRAPH, [b"graph", b"other"]), (kl_core.WEIGHTS, [b"weights"] * 2)]:
        assert [graph.file(name).read_bytes() for graph in (first, second)] == contents
    assert first.shared is second.shared and second.manifest.methods == ["second"]
