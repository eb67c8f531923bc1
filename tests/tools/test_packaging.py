"""The wheel, built from the source archive without a network, and used outside the checkout."""

import ast
import shutil
import subprocess
import sys
from importlib.metadata import Distribution, packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from launch import environment

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.xdist_group("packaging")


def build(kind, source, out):
    code = f"import sys, setuptools.build_meta as backend; backend.build_{kind}(sys.argv[1])"
    built = subprocess.run([sys.executable, "-c", code, out], cwd=source, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    (archive,) = out.iterdir()
    return archive


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `source`, a copy without the checkout's egg-info that would list files too, and the wheel in `site`."""
    folder = tmp_path_factory.mktemp("packaging")
    for name in "lazydata", "tests":
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, folder / "source")
    shutil.unpack_archive(build("sdist", folder / "source", folder / "sdist"), folder / "unpacked")
    (unpacked,) = (folder / "unpacked").iterdir()
    shutil.unpack_archive(build("wheel", unpacked, folder / "wheel"), folder / "site", "zip")
    return folder


@pytest.fixture(scope="module")
def distribution(folder):
    (found,) = Distribution.discover(path=[str(folder / "site")])
    return found


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_package_and_no_other(folder, distribution):
    assert {path.parts[0] for path in distribution.files} == {"lazydata", f"lazydata-{distribution.version}.dist-info"}
    assert files_in(folder / "site" / "lazydata") == files_in(folder / "source" / "lazydata")


def test_the_command_runs_from_the_wheel(folder, distribution, tmp_path):
    script = distribution.entry_points["lazydata"]
    code = f"import sys, {script.module} as module; print(module.__file__, file=sys.stderr); module.{script.attr}()"
    env = environment(PYTHONPATH=folder / "site", PYTHONDONTWRITEBYTECODE=1)
    for option, expected in ("--version", f"lazydata {distribution.version}\n"), ("--help", "Usage: lazydata"):
        ran = subprocess.run(
            [sys.executable, "-c", code, option], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr
        assert ran.stdout.startswith(expected)
        assert ran.stderr.startswith(str(folder / "site"))


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
            yield from (module.partition(".")[0] for module in modules)


def test_the_wheel_requires_what_it_imports(folder, distribution):
    imported = {name for path in (folder / "site").rglob("*.py") for name in imported_names(path)}
    providers = {"bnlp": ["bnlp_toolkit"], **packages_distributions()}  # It is not installed on every Python.
    choices = {
        module: {canonicalize_name(name) for name in providers.get(module, [module])}
        for module in imported - sys.stdlib_module_names - {"lazydata"}
    }
    requirements = [Requirement(line) for line in distribution.requires]
    always = {canonicalize_name(each.name) for each in requirements if "extra" not in str(each.marker)}
    optional = {
        canonicalize_name(each.name)
        for each in requirements
        if each.marker and not any(each.marker.evaluate({"extra": extra}) for extra in ("dev", "benchmarks"))
    }
    assert not [module for module, names in choices.items() if not names & (always | optional)], "not declared"
    assert not always.difference(*choices.values()), "never imported"
