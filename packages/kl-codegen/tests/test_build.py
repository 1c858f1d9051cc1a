import ctypes
import os
import re
import select
import shlex
import shutil

import pytest

import faults
from kl_codegen import build_library, check_compiler, find_compiler
from kl_core import BackendError, BuildError

pytestmark = pytest.mark.usefixtures("empty_cache")

ANSWER = '#include "kl_tables.h"\nKL_EXPORT int answer() { return %s; }\n'


def answer(library):
    return ctypes.CDLL(str(library)).answer()


def use_script(folder, body, monkeypatch):
    script = folder / "a compiler's script"
    script.write_text(f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))


def log_of(error):
    with open(re.search(r"/\S+\.log", str(error))[0]) as file:
        return file.read()


def test_equal_content_is_built_once():
    first = build_library("test", ANSWER % 1)
    inode = first.stat().st_ino
    assert build_library("test", ANSWER % 1).stat().st_ino == inode


def test_a_changed_source_or_file_runs_the_new_code_in_this_process(tmp_path):
    assert [answer(build_library("test", ANSWER % n)) for n in (1, 2)] == [1, 2]
    for n in (3, 4):
        (tmp_path / "value.h").write_text(f"#define VALUE {n}")
        assert answer(build_library("test", '#include "value.h"\n' + ANSWER % "VALUE", [tmp_path / "value.h"])) == n


@pytest.mark.parametrize("damage", faults.DAMAGE)
def test_a_damaged_library_is_built_again(damage):
    whole = (library := build_library("test", ANSWER % 5)).read_bytes()
    damage(library)
    assert build_library("test", ANSWER % 5).read_bytes() == whole


def test_a_library_is_executable_as_the_linker_made_it():
    assert os.access(build_library("test", ANSWER % 1), os.X_OK)


def test_any_cache_path_works(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_CACHE_DIR", str(tmp_path / 'it\'s a "$(cache)", é\n'))
    assert answer(build_library("test", ANSWER % 6)) == 6


@pytest.mark.parametrize(
    ("phase", "source", "said"),
    [
        ("compile", "int broken = undeclared;", "undeclared"),
        ("link", 'extern "C" int absent();\n' + ANSWER % "absent()", "absent"),
        (
            "load",
            "#include <stdio.h>\n#include <stdlib.h>\n"
            '__attribute__((constructor)) void start() { fputs("giving up", stderr); abort(); }',
            "giving up",
        ),
    ],
    ids=["compile", "link", "load"],
)
def test_a_failure_names_its_phase_and_keeps_a_log(empty_cache, phase, source, said):
    with pytest.raises(BuildError, match=rf"(?s)The {phase} phase .* failed.*{said}") as caught:
        build_library("test", source)
    log = log_of(caught.value)
    assert log.startswith(f"[compile] {shlex.join(find_compiler())} ")
    assert said in log.split(f"[{phase}] ")[-1]
    assert not list(empty_cache.rglob("*.so"))


def test_a_timeout_ends_the_whole_process_group(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    use_script(tmp_path, f"sleep 300 > {shlex.quote(str(pipe))} & echo started; wait", monkeypatch)
    monkeypatch.setenv("KERNEL_LENS_BUILD_TIMEOUT", "2")
    with pytest.raises(BuildError, match=r"compile phase .* timed out after 2 s") as caught:
        build_library("test", "")
    assert log_of(caught.value).endswith("started\n")
    # The pipe reads as ended only when the compiler's child has opened it and is gone.
    assert select.select([reader], [], [], 60)[0]
    assert os.read(reader, 1) == b""
    os.close(reader)


@pytest.mark.parametrize("seconds", ["soon", "0", "-1", "nan", "inf"])
def test_a_timeout_that_is_no_duration_is_refused(seconds, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_BUILD_TIMEOUT", seconds)
    with pytest.raises(BuildError, match=f"KERNEL_LENS_BUILD_TIMEOUT is '{seconds}'"):
        build_library("test", "")


@pytest.mark.parametrize("command", ["no-such-compiler", "g++ 'unclosed"])
def test_a_missing_compiler_comes_with_the_fix(command, monkeypatch):
    monkeypatch.setenv("CXX", command)
    assert not check_compiler().ok
    with pytest.raises(BackendError, match=rf"(?s)tried CXX={re.escape(command)}.*apt install g\+\+"):
        build_library("test", "")


def test_cxx_may_carry_flags(monkeypatch):
    monkeypatch.setenv("CXX", f"{shutil.which('g++')} -DVALUE=7")
    assert answer(build_library("test", ANSWER % "VALUE")) == 7
