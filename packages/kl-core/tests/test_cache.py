import errno
import itertools
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import faults
import kl_core
from handmade import AWKWARD_NAMES, publish, weights_of
from kl_core import BundleError, LoadedModel, open_bundle

pytestmark = pytest.mark.usefixtures("empty_cache")


def versions(cache):
    return [path for path in cache.glob("models/*/*") if path.is_dir()]


def test_a_name_stands_for_its_latest_bundle(empty_cache):
    publish(weights=b"first")
    publish(weights=b"second")
    assert weights_of("sample") == b"second"
    assert len(versions(empty_cache)) == 1
    assert not list((empty_cache / "staging").iterdir())


def test_an_equal_bundle_keeps_its_folder():
    first = publish()
    inode = first.path.stat().st_ino
    second = publish()
    assert (second.path, second.path.stat().st_ino) == (first.path, inode)


@pytest.mark.parametrize("by_path", [False, True])
def test_a_loaded_bundle_stays_until_it_is_closed(by_path):
    path = publish(weights=b"old").path
    model = LoadedModel(open_bundle(path if by_path else "sample"))
    publish(weights=b"new")
    assert model.bundle.file(kl_core.WEIGHTS).read_bytes() == b"old"
    model.close()
    publish(weights=b"newer")
    assert not path.exists()


def test_any_name_stays_inside_the_cache(empty_cache, tmp_path):
    names = [*AWKWARD_NAMES, "two_words", "TWO WORDS"]
    for number, name in enumerate(names):
        assert publish(name, b"%d" % number).path.parent.parent == empty_cache / "models"
    assert [weights_of(name) for name in names] == [b"%d" % number for number in range(len(names))]
    assert [model.name for model in kl_core.cached_models()] == sorted(names)
    assert list(tmp_path.iterdir()) == [empty_cache]


def test_a_name_never_hides_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cached = publish("scorer", b"cached")
    (tmp_path / "scorer").mkdir()
    (tmp_path / "scorer/config.json").write_text("{}")
    assert weights_of("scorer") == b"cached"
    shutil.rmtree("scorer")
    LoadedModel(cached).export("scorer")
    assert weights_of("scorer") == b"cached"
    LoadedModel(publish("release", b"exported")).export("scorer")
    with pytest.raises(BundleError, match="both a model in the cache and the folder") as raised:
        open_bundle("scorer")
    assert list(map(weights_of, re.findall("'(.*?)'", raised.value.remedy))) == [b"exported", b"cached"]
    assert weights_of(Path("scorer")) == weights_of("./scorer") == b"exported"


def test_an_unknown_name_is_refused(empty_cache):
    with pytest.raises(BundleError, match="'absent' is neither a model"):
        open_bundle("absent")
    assert not empty_cache.exists()


@pytest.mark.parametrize("damage", faults.DAMAGE)
@pytest.mark.parametrize("file", [kl_core.MANIFEST, kl_core.WEIGHTS, "../current"])
def test_compiling_again_repairs_damage(file, damage):
    damage(publish().path / file)
    with pytest.raises(BundleError):
        open_bundle("sample")
    publish()
    assert weights_of("sample") == b"weights"


def test_a_kill_at_any_step_leaves_a_whole_bundle(empty_cache):
    seen = set()
    for step in itertools.count():
        publish(weights=b"old")
        assert len(versions(empty_cache)) == 1
        assert not list((empty_cache / "staging").iterdir())
        if not faults.killed_at(step, empty_cache, lambda: publish(weights=b"new")):
            break
        seen.add(weights_of("sample"))
    assert seen == {b"old", b"new"}


def publish_and_load(number):
    for turn in range(10):
        mine = b"%d" % ((number + turn) % 3)
        assert publish(weights=mine).file(kl_core.WEIGHTS).read_bytes() == mine
        held = open_bundle("sample")
        assert held.file(kl_core.WEIGHTS).read_bytes() in (b"0", b"1", b"2")


def test_processes_race_without_loss():
    assert faults.all_at_once([lambda n=n: publish_and_load(n) for n in range(8)]) == [0] * 8
    assert weights_of("sample") in (b"0", b"1", b"2")


def test_threads_race_without_loss():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(publish_and_load, range(8)))
    assert weights_of("sample") in (b"0", b"1", b"2")


def test_staging_names_a_full_disk_and_cleans_up():
    with pytest.raises(BundleError, match=r"(?s)disk is full.*KERNEL_LENS_CACHE_DIR"), kl_core.staging() as folder:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not folder.exists()


def test_a_cache_that_cannot_be_made_is_named(empty_cache):
    empty_cache.write_text("a file")
    with pytest.raises(BundleError, match=r"(?s)Not a directory.*KERNEL_LENS_CACHE_DIR"):
        publish()


def test_a_read_only_cache_loads(empty_cache):
    publish()
    code = "import kl_core; print(kl_core.open_bundle('sample').manifest.name)"
    assert subprocess.check_output([*faults.read_only(empty_cache), sys.executable, "-c", code]) == b"sample\n"


def test_listing_shows_damage_and_removal_clears_it(empty_cache):
    good, bad = publish("good").path, publish("bad").path
    faults.alter(bad / kl_core.MANIFEST)
    faults.truncate(publish("worse").path / "../current")
    listed = kl_core.cached_models()
    assert [bool(model.problem) for model in listed] == [True, False, True]
    size = sum(len(data) for name, data in faults.contents(good).items() if name != kl_core.MANIFEST)
    assert listed[1] == kl_core.CachedModel("good", good, size, ("onnx",), ("sm_90",))
    for model in listed:
        kl_core.remove_cached(model.name)
    assert not list((empty_cache / "models").iterdir())
    with pytest.raises(BundleError, match="no model named 'good'"):
        kl_core.remove_cached("good")


def test_removal_spares_a_loaded_bundle():
    held = publish()
    kl_core.remove_cached("sample")
    assert kl_core.cached_models() == []
    assert held.file(kl_core.WEIGHTS).read_bytes() == b"weights"


def test_a_cache_deleted_by_hand_is_reported(empty_cache):
    held = publish()
    shutil.rmtree(empty_cache)
    with pytest.raises(BundleError, match="replaced or removed"):
        held.file(kl_core.WEIGHTS)


def test_a_killed_write_leaves_no_torn_file_and_the_next_one_tidies_up(tmp_path):
    file = tmp_path / "part.bin"
    kl_core.write_checked(file, b"old")
    step = 0
    while faults.killed_at(step, tmp_path, lambda: kl_core.write_checked(file, b"new")):
        assert kl_core.read_checked(file) in (b"old", b"new", None)
        kl_core.write_checked(file, b"old")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["part.bin", "part.sha256"]
        step += 1
    assert step > 4 and kl_core.read_checked(file) == b"new"
