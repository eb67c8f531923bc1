import json
import re
from itertools import groupby

import pytest

import lazydata as ld
from corpus import write_rows
from jobs.with_lightning import fit
from launch import run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def epochs_of(steps):
    return [[id for step in own for id in step[2]] for _, own in groupby(steps, lambda step: step[1])]


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ({"max_epochs": 3}, {"lanes": 1}),
        ({"max_epochs": 3, "limit_val_batches": 0}, {"lanes": 2}),
        ({"max_epochs": 3, "limit_train_batches": 2}, {}),
        ({"max_epochs": 3}, {"steps": 3}),
        ({"max_steps": 9, "val_check_interval": 4}, {}),
        ({"max_steps": 9, "limit_train_batches": 4}, {}),
    ],
)
def test_a_run_resumes_from_every_checkpoint(tmp_path, limits, options):
    arguments = write_rows(tmp_path / "rows", [11]), tmp_path / "out", limits, options
    steps = fit(*arguments)["steps"]
    epochs = epochs_of(steps)
    assert len(set(map(tuple, epochs))) == len(epochs) == limits.get("max_epochs", len(epochs))
    if "lanes" in options:
        assert list(map(sorted, epochs)) == [list(range(11))] * 3
    saved = sorted((tmp_path / "out").iterdir())
    assert len(saved) > len(steps)
    for path in saved:
        assert fit(*arguments, path)["steps"] == steps[int(re.search(r"\d+", path.name)[0]) :], path.name


def test_epochs_of_a_mix_keep_its_weights(tmp_path):
    few, many = (ld.source(write_rows(tmp_path / str(n), [n], first=n)) for n in (6, 54))
    mixed = ld.mix({"few": few, "many": many})
    for ids in epochs_of(fit(mixed, tmp_path / "out", {"max_epochs": 2}, {"lanes": 1})["steps"]):
        assert len(ids) == 60 and 25 < sum(id < 54 for id in ids) < 35
    with pytest.warns(UserWarning, match="nothing is validated"):
        fit(mixed, tmp_path / "endless", {"max_steps": 1}, {})


@pytest.mark.parametrize("order", [2, 3])
def test_a_new_run_shuffles_a_stream_and_any_run_resumes(tmp_path, order):
    arguments = ld.source(write_rows(tmp_path / "rows", [11])), tmp_path / "out", {"max_epochs": 2}
    steps = fit(*arguments, {"lanes": 1, "order": order})["steps"]
    assert [ids == sorted(ids) for ids in epochs_of(steps)] == [order == 2] * 2
    assert fit(*arguments, {"lanes": 1}, tmp_path / "out" / "step=2.ckpt")["steps"] == steps[2:]


def test_two_ranks(tmp_path):
    run("with_lightning.py", write_rows(tmp_path / "rows", [19]), tmp_path, ranks=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in first:
        for unbroken, *resumed in first[name], second[name]:
            assert [own["steps"] for own in resumed] == [unbroken["steps"][2:], unbroken["steps"][4:]]
            assert unbroken["mean"] == pytest.approx(9)
    assert sorted(first["endless"][0]["evaluated"] + second["endless"][0]["evaluated"]) == list(range(19))
    for ours, theirs in zip(*(epochs_of(own["epochs"][0]["steps"]) for own in (first, second)), strict=True):
        assert set(ours + theirs) == set(range(19)) and len(ours + theirs) <= 19 + 3
