import itertools
import pickle
import shutil

import pytest

import faults
import kl_core
from handmade import publish, weights_of
from kl_core import BackendError, BackendRecord, BundleError, LoadedModel, UsageError, open_bundle

pytestmark = pytest.mark.usefixtures("empty_cache")

TWO = {"onnx": BackendRecord(("onnx/libone.so",)), "other": BackendRecord(("other/libtwo.so",))}


def model(weights=b"weights", **changes):
    return LoadedModel(publish(weights=weights, **changes))


@pytest.fixture
def out(tmp_path):
    return tmp_path / 'it\'s "out"\n' / "deploy"


def test_an_export_is_a_copy_that_needs_no_cache(out, empty_cache, tmp_path):
    compiled = model()
    assert compiled.export(str(out)) == out
    assert faults.contents(out) == faults.contents(compiled.path)
    assert list(out.parent.iterdir()) == [out]
    assert out.stat().st_mode == out.parent.stat().st_mode
    shutil.rmtree(empty_cache)
    assert weights_of(LoadedModel(open_bundle(out)).export(tmp_path / "again")) == b"weights"


@pytest.mark.parametrize("exchange", [True, False])
def test_an_export_replaces_an_earlier_one(out, exchange, monkeypatch):
    if not exchange:
        monkeypatch.setattr("kl_core._store.files._exchange", lambda one, other: False)
    model(b"old", backends=TWO).export(out)
    new = model(b"new")
    new.export(out)
    assert faults.contents(out) == faults.contents(new.path)
    assert list(out.parent.iterdir()) == [out]


def test_a_bundle_can_be_exported_onto_itself_but_not_into_itself(out):
    loaded = LoadedModel(open_bundle(model().export(out)))
    loaded.export(out)
    assert loaded.bundle.file(kl_core.WEIGHTS).read_bytes() == b"weights"
    with pytest.raises(BundleError, match="inside the bundle"):
        loaded.export(out / "copy")


def test_files_of_a_replaced_export_are_not_mixed_with_the_old(out):
    loaded = open_bundle(model(b"old").export(out))
    model(b"new").export(out)
    with pytest.raises(BundleError, match="replaced or removed after it was opened"):
        loaded.file(kl_core.WEIGHTS)


def test_a_link_to_a_folder_stays_a_link(out, tmp_path):
    (tmp_path / "link").symlink_to(model(b"old").export(out))
    model(b"new").export(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert weights_of(out) == b"new"


@pytest.mark.parametrize("exported_before", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "onnx/notes.txt", "manifest.json"])
def test_an_export_deletes_nothing_of_the_users(out, name, exported_before):
    if exported_before:
        model().export(out)
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text('{"mine": true}')
    before = faults.contents(out.parent)
    with pytest.raises(BundleError, match="new or empty folder"):
        model().export(out)
    with pytest.raises(BundleError):
        model().export(out / name)
    assert faults.contents(out.parent) == before


def test_the_working_directory_is_not_replaced(out, monkeypatch):
    out.mkdir(parents=True)
    monkeypatch.chdir(out)
    with pytest.raises(BundleError, match="working directory"):
        model().export(".")


@pytest.mark.parametrize("damage", faults.DAMAGE)
def test_damage_since_the_load_is_not_exported(out, damage):
    model(b"old").export(out)
    new = model(b"new")
    damage(new.path / kl_core.WEIGHTS)
    with pytest.raises(BundleError) as caught:
        new.export(out)
    assert str(new.path / kl_core.WEIGHTS) in caught.value.cause
    assert weights_of(out) == b"old"


def test_a_kill_at_any_step_leaves_a_whole_export(out):
    old, new, seen = model(b"old"), model(b"new"), set()
    for step in itertools.count():
        old.export(out)
        assert list(out.parent.iterdir()) == [out]
        if not faults.killed_at(step, out.parent, lambda: new.export(out)):
            break
        seen.add(weights_of(out))
    assert seen == {b"old", b"new"}


def test_options_that_make_no_sense_are_refused(out):
    with pytest.raises(UsageError, match="format='zip'"):
        model().export(out, "zip")
    with pytest.raises(UsageError, match="all of its backends"):
        model().export(out, backend="onnx")
    with pytest.raises(UsageError, match="not a path"):
        model().export(out / "\0")
    assert not out.parent.exists()


@pytest.mark.parametrize(
    ("libs", "expected"),
    [(None, "one two"), ("all", "one two"), (["all"], "one two"), ("other", "two"), (["onnx"], "one")],
)
def test_extract_libs(out, libs, expected):
    paths = kl_core.extract_libs(model(backends=TWO), out, libs)
    assert paths == sorted(out.iterdir()) == [out / f"lib{name}.so" for name in expected.split()]
    assert all(path.read_bytes().endswith(path.name.encode()) for path in paths)


def test_extract_libs_checks_all_names_first(out):
    with pytest.raises(BackendError, match="not for 'tensorrt'"):
        kl_core.extract_libs(model(), out, ["onnx", "tensorrt"])
    assert not out.exists()


def test_export_library_replaces_only_a_library_and_never_in_place(out):
    two = model(backends=TWO)
    with pytest.raises(UsageError, match="backend="):
        two.export_library(out)
    with two.export_library(out, "onnx").open("rb") as in_use:
        assert two.export_library(out, "other").read_bytes().endswith(b"libtwo.so")
        assert in_use.read().endswith(b"libone.so")
    out.write_text("mine")
    with pytest.raises(BundleError, match="not a library"):
        model().export_library(out)
    assert out.read_text() == "mine"


class Subclass(LoadedModel):
    pass


def test_a_model_pickles_as_its_path():
    original = Subclass(publish(weights=bytes(1 << 20)))
    data = pickle.dumps(original)
    assert len(data) < 1000
    publish(weights=b"a later compile")
    with pickle.loads(data) as copy:
        assert (type(copy), copy.path) == (Subclass, original.path)
    with pytest.raises(UsageError, match="is closed"):
        copy.run(())
