"""No build is lost or corrupted."""

import shutil

import pytest

import faults
import kernel_lens as kl
from production.models import Scaled, factor_of

FORKABLE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@pytest.mark.slow
def test_a_compile_killed_at_20_points_loses_nothing(python, empty_cache):
    python("-m", "production.scenarios", "kills", **FORKABLE)


@pytest.mark.slow
def test_a_killed_compile_leaves_all_old_methods_or_all_new_ones(python, empty_cache):
    python("-m", "production.scenarios", "kills_of_two_methods", **FORKABLE)


@pytest.mark.slow
def test_8_compiles_of_one_name_each_get_their_own_model(python, empty_cache):
    python("-m", "production.scenarios", "race", **FORKABLE)


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(python, empty_cache):
    python("-m", "production.scenarios", "full_disk", prefix=faults.on_small_disk(empty_cache.parent), **FORKABLE)


@pytest.mark.parametrize("damage", faults.DAMAGE)
def test_damage_to_each_file_is_named(exported, tmp_path, damage):
    bundle = shutil.copytree(exported, tmp_path / "copy")
    files = {name: data for name, data in faults.contents(bundle).items() if data}
    assert {name.rpartition(".")[2] for name in files} >= {"json", "onnx", "bin", "cubin", "so", "py"}
    for name, data in files.items():
        damage(bundle / name)
        with pytest.raises(kl.KernelLensError) as caught:
            kl.load(bundle)
        assert str(bundle / name) in str(caught.value)
        (bundle / name).write_bytes(data)
    assert kl.load(bundle).name == "served"


def test_a_recompile_runs_the_new_code_and_the_old_model_keeps_running(backend):
    running = Scaled(2.0).compile("twice", backend)
    assert factor_of(running) == 2
    waiting = kl.load("twice")
    assert factor_of(Scaled(3.0).compile("twice", backend)) == 3
    assert [factor_of(model) for model in (running, waiting, kl.load("twice"))] == [2, 2, 3]


def test_a_running_model_outlives_an_export_over_its_folder(backend, tmp_path):
    running = kl.load(Scaled(2.0).compile("over", backend).export(tmp_path / "deploy"))
    assert factor_of(running) == 2
    Scaled(3.0).compile("over", backend).export(tmp_path / "deploy")
    assert [factor_of(running), factor_of(kl.load(tmp_path / "deploy"))] == [2, 3]
