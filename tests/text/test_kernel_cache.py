"""The cache of kernels, on a copy of the package."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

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
