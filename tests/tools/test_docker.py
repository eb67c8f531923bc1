"""The image's and the compose file's own commands, run without an engine and on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launch import environment, free_port
from servers import Served

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()
SERVICES = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]
HEALTH_CHECK, SERVE = (json.loads(command) for command in re.findall(r"CMD (\[.*\])", DOCKERFILE))


@pytest.fixture
def app(tmp_path):
    """What the image has in /app."""
    for source in re.search(r"^COPY (.*) /app/$", DOCKERFILE, re.MULTILINE)[1].split():
        shutil.copy(ROOT / source, tmp_path)
    return tmp_path


def run(command, folder, env):
    assert command[0] == "python"
    return subprocess.run([sys.executable, *command[1:]], cwd=folder, env=env, capture_output=True, text=True)


def test_compose_accepts_the_file_only_with_a_token():
    if not (compose := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not installed")
    command = [compose, "-f", ROOT / "docker" / "compose.yaml", "config", "--format=json"]
    refused = subprocess.run(command, env=os.environ | {"LAZYDATA_TOKEN": ""}, capture_output=True, text=True)
    assert refused.returncode and "LAZYDATA_TOKEN" in refused.stderr
    services = json.loads(subprocess.check_output(command, env=os.environ | {"LAZYDATA_TOKEN": "secret"}))["services"]
    assert services["trainer"]["deploy"]["replicas"] == 2
    assert f"--ledger={services['server']['volumes'][0]['target']}/run.ledger" in SERVE


@pytest.mark.slow
def test_the_trainer_learns_from_the_server_and_health_follows_it(app, pretrained):
    pretrained(yaml.safe_load((app / "recipe.yaml").read_text())["task"]["tokenizer"])
    env, http_port = environment(LAZYDATA_TOKEN="secret"), free_port()
    own_http_port = next(option for option in SERVE if option.startswith("--http-port=")).partition("=")[2]
    check = [part.replace(own_http_port, str(http_port)) for part in HEALTH_CHECK]
    options = [option for option in SERVE[3:] if not option.startswith(("--host", "--port", "--http-port", "--ledger"))]

    with Served(app / SERVE[2], *options, f"--http-port={http_port}", env=env) as server:
        assert run(check, app, env).returncode == 0
        command = [part.replace("grpc://server:8815", server.address) for part in SERVICES["trainer"]["command"]]
        trained = run([*command, "--steps=5"], app, env)
        assert trained.returncode == 0, trained.stderr
        first, last = map(float, re.findall(r"loss (\S+)", trained.stdout))
        assert last < first
        assert server.status()["acknowledged"] == 5 * 8
        assert server.stop() == 0
    assert run(check, app, env).returncode == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_kernel_reaches_an_empty_cache_and_is_found_again(app):
    env = environment(NUMBA_CACHE_DIR=app / "cache", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    first, second = (run(["python", "compile_kernels.py"], app, env) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert "compiling kernels" in first.stderr
    assert second.stdout.endswith("compiled 0\n")
