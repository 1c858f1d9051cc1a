import sys

import pytest

from kl_core import BackendError, backend_names, get_backend

SOURCE = """
class Good:
    name, schema_version, automatic = "good", 2, True
    check = build = load = print

class Newer(Good):
    name, schema_version = "newer", 3

class Older(Good):
    name, schema_version = "older", 1

class Partial:
    name, schema_version = "partial", 2
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "plug.py").write_text(SOURCE)
    (tmp_path / "plug_broken.py").write_text("raise SystemExit('no licence')")
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kernel_lens.backends]\ngood = plug:Good\nnewer = plug:Newer\nolder = plug:Older\n"
        "partial = plug:Partial\nbroken = plug_broken:X\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("plug", None)


def test_listing_imports_nothing():
    assert {"good", "broken"} <= set(backend_names())
    assert "plug" not in sys.modules


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("broken", r"(?s)no licence.*uninstall plug"),
        ("newer", "wants schema version 3"),
        ("older", r"(?s)'older' wants schema version 1.*Upgrade.* plug"),
        ("partial", "does not implement"),
        ("absent", r"Installed: .*good"),
    ],
)
def test_a_bad_backend_is_named_and_harms_no_other(name, cause):
    with pytest.raises(BackendError, match=cause):
        get_backend(name)
    assert get_backend("good").name == "good"
