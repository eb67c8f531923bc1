"""`torch.distributed.checkpoint`: changing a run through it, and inspecting its folders."""

import io
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lazydata as ld
from corpus import ids, take, write_rows
from launch import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")
FIRST_OF_B = 10_000


def write_recipes(folder):
    write_rows(folder / "a", [300, 300])
    write_rows(folder / "b", [300, 300], first=FIRST_OF_B)
    for name, weight in {"first": 1, "second": 9}.items():
        text = f"sources: {{a: {{path: a, weight: 1}}, b: {{path: b, weight: {weight}}}}}\nshuffle: 20"
        (folder / f"{name}.yaml").write_text(text)
    return ld.load(folder / "first.yaml"), ld.load(folder / "second.yaml")


def inspected_ids(stream, state, **options):
    instances = ld.inspect(stream, state=state, **options).report.instances
    return [int("".join(stretch.text for stretch in instance.lines["id"])) for instance in instances]


def advanced(stream, count=3, **options):
    loader = stream.batches(5, **options)
    take(loader, count)
    return loader


@pytest.mark.slow
def test_two_ranks_save_and_three_or_one_go_on_with_new_weights(tmp_path):
    first, second = write_recipes(tmp_path)
    run("checkpointed.py", tmp_path, "first", ranks=2)
    run("checkpointed.py", tmp_path, "second", "first", ranks=3)

    def seen(name, ranks, part):
        by_rank = [json.loads((tmp_path / f"{name}.{rank}.json").read_text())[part] for rank in range(ranks)]
        return [batch for step in zip(*by_rank, strict=True) for batch in step]

    before, later = ids(seen("first", 2, "before")), ids(seen("second", 3, "before"))
    assert sum(id >= FIRST_OF_B for id in later) / len(later) == pytest.approx(0.9, abs=0.1)
    assert inspected_ids(first, tmp_path / "first", world_size=2) == ids(seen("first", 2, "after"))
    assert inspected_ids(second, tmp_path / "second", world_size=3) == ids(seen("second", 3, "after"))

    alone = second.batches(5, lanes=24)
    with pytest.raises(ld.LazyDataError, match="weights"):
        dcp.load({"loader": alone}, checkpoint_id=tmp_path / "first")
    dcp.load({"loader": alone.allowing("weights", "lanes")}, checkpoint_id=tmp_path / "first")
    assert ids(take(alone, 18)) == later
    assert len({*before, *later}) == len(before + later)


class Holder:
    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"data": {"train": [self.loader.state_dict()]}, "step": 3}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"]["train"][0])


class Witness:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_nested_loader_is_found_among_other_values_and_nothing_is_unpickled(tmp_path, threads):
    first, second = write_recipes(tmp_path)
    loader, folder, archive = advanced(first), tmp_path / "checkpoint", io.BytesIO()
    torch.save(torch.ones(3), archive)
    others = {
        "witness": Witness(tmp_path / "unpickled"),
        "pair": (torch.ones(2), torch.ones(2)),
        "archive": archive.getvalue(),
        "json": '{"version": 1}',
        "name": "torch._utils",
        "weights": torch.ones(1000),
    }
    evaluation = advanced(ld.source(tmp_path / "a"), 1)
    writer = dcp.FileSystemWriter(folder, thread_count=threads)
    dcp.save(others | {"evaluation": evaluation, "app": Holder(loader)}, storage_writer=writer)
    changed, expected = second.batches(5), second.batches(5)
    dcp.load({"app": Holder(changed.allowing(["weights"]))}, checkpoint_id=folder)
    expected.load_state_dict(loader.state_dict(), allow=["weights"])
    assert take(changed, 3) == take(expected, 3)

    metadata = pickle.dumps([Witness(tmp_path / "unpickled"), (folder / ".metadata").read_bytes()])
    (folder / ".metadata").write_bytes(metadata)
    assert inspected_ids(first, folder) == ids(take(loader, 1))
    assert inspected_ids(ld.source(tmp_path / "a"), folder) == ids(take(evaluation, 1))
    with pytest.raises(ld.LazyDataError, match="none of the 2 states"):
        ld.inspect(second, state=folder)
    assert not (tmp_path / "unpickled").exists()


def test_nothing_is_read_after_the_first_tensor_or_of_an_earlier_checkpoint(tmp_path):
    stream = write_recipes(tmp_path)[0]
    earlier, loader = advanced(stream, 1), advanced(stream)
    dcp.save({"loader": earlier}, checkpoint_id=tmp_path / "earlier")
    dcp.save({"weights": torch.ones(9), "loader": loader}, checkpoint_id=tmp_path / "later")
    shutil.copy(tmp_path / "earlier" / "__0_0.distcp", tmp_path / "later" / "__1_0.distcp")
    with (tmp_path / "later" / "__0_0.distcp").open("ab") as file:
        file.write((tmp_path / "earlier" / "__0_0.distcp").read_bytes())
    assert inspected_ids(stream, tmp_path / "later") == ids(take(loader, 1))


def test_unusable_checkpoints_and_words_are_explained(tmp_path):
    stream, folder = write_recipes(tmp_path)[0], tmp_path / "checkpoint"
    with pytest.raises(ld.LazyDataError, match="some of"):
        stream.batches(5).allowing("weight")
    with pytest.raises(dcp.CheckpointException, match="only top-level values"):
        dcp.save({"data": {"loader": advanced(stream)}}, checkpoint_id=tmp_path / "nested")
    with pytest.raises(ld.LazyDataError, match="did not finish"):
        ld.inspect(stream, state=tmp_path / "nested")
    dcp.save({"one": advanced(stream), "other": advanced(stream, seed=1)}, checkpoint_id=folder)
    with pytest.raises(ld.LazyDataError, match="2 states of this stream"):
        ld.inspect(stream, state=folder)
    whole = (folder / "__0_0.distcp").read_bytes()
    for size in 0, 10, 40, 64, 66, 200:
        (folder / "__0_0.distcp").write_bytes(whole[:size])
        with pytest.raises(ld.LazyDataError, match=re.escape("found no loader's state")):
            ld.inspect(stream, state=folder)
