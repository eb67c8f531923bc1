"""The cache of kernels, on a copy of the package and with a tiny kernel."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

import lazydata as ld
from launch import environment

SCRIPT = (
    "from lazydata.sources.base.utf8 import is_utf8; import pyarrow as pa; "
    "print(is_utf8(pa.array(['é'], 'large_string')))"
)


def copied(folder):
    return shutil.copytree(Path(ld.__file__).parent, folder / "lazydata", ignore=shutil.ignore_patterns("__pycache__"))


def checked(folder, **settings):
    env = environment(NUMBA_CACHE_DIR="", **settings)
    done = subprocess.run([sys.executable, "-B", "-c", SCRIPT], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


@pytest.mark.slow
def test_a_kernel_is_compiled_once_and_again_when_a_helper_in_another_file_changes(tmp_path):
    machine = copied(tmp_path) / "base" / "machine.py"
    assert "compiling" in checked(tmp_path)[1]
    assert checked(tmp_path) == ("True", "")
    machine.write_text(machine.read_text().replace('">="', '"<"'))
    assert checked(tmp_path)[0] == "False"


@pytest.mark.slow
def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    """Files stand where the folders would be made, since permissions do not stop root."""
    for folder in [path.parent for path in copied(tmp_path).rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    result, log = checked(tmp_path, HOME=home, XDG_CACHE_HOME=home, LOCALAPPDATA=home)
    assert result == "True" and "set NUMBA_CACHE_DIR" in log


@pytest.mark.slow
def test_ranks_that_start_together_compile_once(tmp_path):
    copied(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: checked(tmp_path, NUMBA_DEBUG_CACHE=1)[0], range(4)))
    saved = Counter(re.findall(r"data saved to (.*)", "\n".join(found)))
    assert all(text.endswith("True") for text in found)
    assert set(saved.values()) == {1} and not any(".2.nbc" in name for name in saved)


# A script that runs the code in its argument, then two signatures of a tiny kernel, and prints how many it compiled.
TINY = """
import os, pathlib, resource, shutil, sys, time
from numba.core import event
from lazydata.base import kernel_cache
from lazydata.base.jit import kernel

@kernel
def scaled(number):
    return number * 0x1234567

def meet(folder, count):
    folder.mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(list(folder.iterdir())) < count:
        assert time.monotonic() < deadline, "the others never came"
        time.sleep(0.01)

def on_compiling(action):
    members = {"on_start": lambda self, started: action(), "on_end": lambda self, ended: None}
    event.register("numba:compile", type("Listener", (event.Listener,), members)())

def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

folder = pathlib.Path(scaled.stats.cache_path)
exec(sys.argv[1])
assert (scaled(3), scaled(0.5)) == (3 * 0x1234567, 0.5 * 0x1234567)
print(sum(scaled.stats.cache_misses.values()))
"""


class Tiny:
    """Runs the tiny kernel in processes that share a cache."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        (folder / "tiny.py").write_text(TINY)

    def run(self, first=""):
        """Run the code `first` and then the kernel. Return the number of signatures that were compiled."""
        env = environment(NUMBA_CACHE_DIR=self.cache, PYTHONPATH=Path(ld.__file__).parents[1])
        command = [sys.executable, "-B", "tiny.py", first]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        self.log = done.stderr
        return int(done.stdout)

    def run_together(self, count, first=""):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(self.run, [f"{first}\nmeet(pathlib.Path('started'), {count})"] * count))

    def files(self, pattern):
        found = sorted(self.cache.rglob(pattern))
        assert found
        return found


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path)


def with_other_constant(stored):
    """Return code that still unpickles and runs, but multiplies by another number."""
    constant = (0x1234567).to_bytes(4, "little")
    return stored.replace(constant, b"\1" + constant[1:])


DAMAGE = {
    "empty index": ("*.nbi", lambda stored: b"", 2),
    "half an index": ("*.nbi", lambda stored: stored[: len(stored) // 2], 2),
    "garbled index": ("*.nbi", lambda stored: stored[::-1], 2),
    "empty code": ("*.nbc", lambda stored: b"", 2),
    "half of one code file": ("*.2.nbc", lambda stored: stored[: len(stored) // 2], 1),
    "zeros for code": ("*.nbc", lambda stored: bytes(len(stored)), 2),
    "broken machine code": ("*.nbc", lambda stored: stored[:600] + b"\xff" * 600 + stored[1200:], 2),
    "wrong machine code": ("*.1.nbc", with_other_constant, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entries_are_compiled_again_and_rewritten(tiny, damage):
    pattern, damaged, lost = DAMAGE[damage]
    assert tiny.run() == 2
    for path in tiny.files(pattern):
        path.write_bytes(damaged(path.read_bytes()))
    assert [tiny.run(), tiny.run()] == [lost, 0]


@pytest.mark.slow
def test_the_code_of_another_signature_is_not_run(tiny):
    """A job that is killed after it wrote the index leaves the code that had the same name before."""
    tiny.run()
    tiny.files("*.nbi")[0].unlink()
    kill = "kernel_cache._CheckedFiles._save_data = lambda *_: print(0, flush=True) or os._exit(0); scaled(0.5)"
    tiny.run(kill)
    assert [tiny.run("assert scaled(0.5) == 0.5 * 0x1234567"), tiny.run()] == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "obstacle", ["limit_files(0)", "limit_files(2000)", "shutil.rmtree(folder); folder.touch()"], ids=range(3)
)
def test_a_cache_that_cannot_be_written_costs_one_warning(tiny, obstacle):
    assert tiny.run(obstacle) == 2
    assert tiny.log.count("set NUMBA_CACHE_DIR") == 1
    assert not list(tiny.cache.rglob("*.tmp.*"))


@pytest.mark.slow
def test_a_full_disk_heals_once_there_is_room_and_its_sound_entries_load(tiny):
    assert [tiny.run("limit_files(2000)"), tiny.run(), tiny.run("limit_files(0)")] == [2, 2, 0]


@pytest.mark.slow
def test_folders_in_the_place_of_files_are_passed_over(tiny):
    tiny.run()
    for path in tiny.files("*.nb?") + list(tiny.cache.rglob("*.lock")):
        path.unlink()
        path.mkdir()
    assert tiny.run() == 2


@pytest.mark.slow
def test_a_folder_that_is_deleted_in_mid_run_is_made_again(tiny):
    assert tiny.run("on_compiling(lambda: shutil.rmtree(folder.parent))") == 2
    assert [tiny.run(), tiny.run()] == [1, 0]


@pytest.mark.slow
def test_a_job_that_is_killed_while_it_compiles_leaves_no_lock(tiny):
    tiny.run("on_compiling(lambda: print(0, flush=True) or os._exit(0))")
    assert [tiny.run("kernel_cache._LOCK_SECONDS = 1000"), tiny.run()] == [2, 0]


@pytest.mark.slow
def test_a_lock_that_is_never_released_is_waited_for_once(tiny):
    tiny.run()
    (index,) = tiny.files("*.nbi")
    index.unlink()
    with FileLock(index.with_suffix(".lock")):
        first = "kernel_cache._LOCK_SECONDS = 0.1; scaled(3); kernel_cache._LOCK_SECONDS = 1000"
        assert [tiny.run(first), tiny.run()] == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("emptied", [None, "*.nbi", "*.nbc"])
def test_ranks_that_start_together_share_the_work_of_healing(tiny, emptied):
    if emptied:
        tiny.run()
        for path in tiny.files(emptied):
            path.write_bytes(b"")
    assert sum(tiny.run_together(4)) < 8
    assert tiny.run() == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 2000])
def test_ranks_compile_side_by_side_if_nothing_can_be_written(tiny, size):
    """Each rank but the first goes on compiling only once all have begun, which they never would in turn."""
    first = f"""
limit_files({size})
def wait_for_the_others():
    try:
        os.mkdir("first")
    except FileExistsError:
        meet(pathlib.Path("compiling"), 4)
on_compiling(wait_for_the_others)
kernel_cache._LOCK_SECONDS = 1000
"""
    assert tiny.run_together(4, first) == [2] * 4
