"""Ways to make a compile or an export go wrong: kills, races, full disks and damaged files."""

import itertools
import os
import signal
import subprocess
import sys
import traceback

import pytest

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
_OTHER_EVENTS = {"fcntl.flock", "subprocess.Popen"}


def fork(work):
    """Start `work` in a copy of this process. Gives a function that waits for its exit code."""
    if pid := os.fork():
        return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def on_each_step(folder, callback):
    """From now on, call `callback(n)` before this process's nth lock, command or file operation in `folder`."""
    steps = itertools.count()

    def hook(event, arguments):
        path = str(arguments[0]) if event in _FILE_EVENTS else ""
        # `rmtree` removes by relative name.
        if event in _OTHER_EVENTS or path.startswith(str(folder)) or (event == "os.remove" and "/" not in path):
            callback(next(steps))

    sys.addaudithook(hook)


def killed_at(step, folder, work):
    """Run `work` in a child that gets SIGKILL at that step. False if it ends before that."""

    def doomed():
        on_each_step(folder, lambda n: n == step and os.kill(os.getpid(), signal.SIGKILL))
        work()

    code = fork(doomed)()
    assert code in (0, -signal.SIGKILL), f"the child failed by itself, with {code}"
    return code != 0


def all_at_once(works):
    """Start each in a process of its own, at the same moment. Gives their exit codes."""
    gate, opener = os.pipe()
    waits = [fork(lambda work=work: (os.read(gate, 1), work())) for work in works]
    os.write(opener, bytes(len(waits)))
    codes = [wait() for wait in waits]
    os.close(gate)
    os.close(opener)
    return codes


def in_private_mounts(mount, folder):
    """A prefix for a command, under which `mount` has been run with `folder` as $0."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', str(folder)]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this system allows no private mount namespace")
    return prefix


def on_small_disk(folder):
    return in_private_mounts('mount -t tmpfs -o size=16m tmpfs "$0"', folder)


def read_only(folder):
    return in_private_mounts('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', folder)


def leave_free(folder, free):
    """Fill the disk of `folder` until `free` bytes are left."""
    filler = folder / "filler"
    filler.unlink(missing_ok=True)
    disk = os.statvfs(folder)
    filler.write_bytes(bytes(max(disk.f_bavail * disk.f_frsize - free, 0)))


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def alter(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = [truncate, alter, os.remove]


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
