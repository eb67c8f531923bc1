"""Real torchrun jobs over gloo."""

import json
import random
import shutil

import pytest
import torch

import lazydata as ld
from corpus import take, write_rows
from launch import EXAMPLES, JOBS, run
from toy import toy_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The rows, and what each rank of a 2-rank job and of a later 4-rank job saw."""
    folder = tmp_path_factory.mktemp("ranks")
    for name, sizes in {"rows": [600, 400], "five": [5], "lopsided": [10, 1000]}.items():
        write_rows(folder / name, sizes, group=400 if name == "lopsided" else 50)
    seen = {}
    for world in 2, 4:
        run("ranks.py", folder, ranks=world)
        seen[world] = [json.loads((folder / f"{world}.{rank}.json").read_text()) for rank in range(world)]
    return ld.source(folder / "rows"), seen


@pytest.mark.parametrize("world", [2, 4])
def test_ranks_are_detected_and_gather_one_state(job, world):
    rows, seen = job
    alone = take(rows.shuffle(20).batches(5), 4 * world + 3)
    for rank, found in enumerate(seen[world]):
        assert found["early"] == alone[rank : 4 * world : world]
        resumed = rows.shuffle(20).batches(5)
        resumed.load_state_dict(found["gathered"])
        assert take(resumed, 3) == alone[-3:]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_ranks_and_workers_see_every_row_once(job, workers):
    assert sorted(id for found in job[1][2] for id in found[f"once {workers}"]) == list(range(1000))


@pytest.mark.parametrize(("case", "rows"), [("five", 5), ("lopsided", 1010), ("workers", 5)])
def test_repeat_gives_equal_steps_and_every_row(job, case, rows):
    first, second = (found[f"repeat {case}"] for found in job[1][2])
    assert len(first) == len(second)
    assert {id for batch in first + second for id in batch} == set(range(rows))


@pytest.mark.parametrize("case", ["five", "lopsided"])
def test_steps_are_equal_on_every_rank(job, case):
    assert [len(found[f"steps {case}"]) for found in job[1][2]] == [9, 9]


def test_a_data_parallel_group_smaller_than_the_world(job):
    _, seen = job
    for rank, found in enumerate(seen[4]):
        assert found["group"] == seen[2][rank // 2]["early"]
        assert found["group state"] == seen[2][0]["gathered"]


def test_distributed_checkpoint_restores_on_another_world_size(job):
    rows, seen = job
    for name, loader in {"plain": rows.batches(5, lanes=2), "shuffled": rows.shuffle(20).batches(5)}.items():
        alone = take(loader, 14)
        for rank, found in enumerate(seen[4]):
            assert found["restored"][name] == [alone[slot] for slot in range(6, 14) if slot % 4 == rank]


@pytest.fixture
def recipe(tmp_path):
    write_rows(tmp_path / "data", [40, 40], documents=True)
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    text = "sources: {toy: {path: data}}\ntask: {name: sop, tokenizer: tokenizer, max_length: 32}\nshuffle: 30"
    (tmp_path / "recipe.yaml").write_text(text)
    return tmp_path / "recipe.yaml"


def logged(log, ranks):
    """The digests of all ranks, step by step."""
    lines = [log.with_suffix(f".{rank}").read_text().split() for rank in range(ranks or 1)]
    return [digest for step in zip(*lines, strict=False) for digest in step]


def assert_same_weights(first, second):
    weights = [torch.load(folder / "checkpoint.pt", weights_only=True)["model"] for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


@pytest.mark.timeout(600)
def test_a_killed_job_resumes_on_other_hardware(recipe, tmp_path):
    def train(name, ranks, **options):
        arguments = [recipe, tmp_path / name, "--steps=10", "--batches-per-step=4", "--save-every=2"]
        arguments += ["--batch-size=4", "--width=16", "--layers=1"]
        log = tmp_path / f"{name}-log"
        result = run("watched.py", EXAMPLES / "pretrain_albert.py", *arguments, ranks=ranks, LOG=log, **options)
        return result, logged(log, ranks)

    _, unbroken = train("unbroken", 2)
    assert len(set(unbroken)) == 40
    result, before = train("killed", 2, KILL_AT=random.Random(3).randrange(5, 18), check=False)
    assert "SIGKILL" in result.stderr
    done = 4 * torch.load(tmp_path / "killed" / "checkpoint.pt", weights_only=True)["step"]
    assert 0 < done < 40
    for name, ranks in ("one", None), ("four", 4):
        shutil.copytree(tmp_path / "killed", tmp_path / name)
        assert before[:done] + train(name, ranks)[1] == unbroken
        assert_same_weights(tmp_path / "unbroken", tmp_path / name)


@pytest.mark.timeout(600)
def test_a_killed_trainer_resumes_without_replay(recipe, tmp_path):
    def train(out, log, **options):
        script = JOBS / "with_trainer.py"
        result = run("watched.py", script, recipe, tmp_path / out, ranks=2, LOG=tmp_path / log, **options)
        return result, logged(tmp_path / log, 2)

    _, unbroken = train("unbroken", "unbroken-log")
    assert len(set(unbroken)) == 32
    result, before = train("killed", "before", KILL_AT=random.Random(3).randrange(8, 12), check=False)
    assert "SIGKILL" in result.stderr
    assert before[:12] + train("killed", "after")[1] == unbroken
    assert_same_weights(tmp_path / "unbroken", tmp_path / "killed")


def test_trainer_and_accelerate_get_every_row_once_or_refuse(tmp_path):
    run("frameworks.py", write_rows(tmp_path / "rows", [64], group=8), tmp_path, ranks=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for case in "whole True", "whole False", "ours with samples", "ours with batches", "accelerate":
        assert sorted(first[case] + second[case]) == list(range(64)), case
    for case in "guessed", "split", "dispatched":
        assert "rank=0, world_size=1" in first[case], case
