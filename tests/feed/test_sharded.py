"""Under Lightning, the ranks of a sharded model evaluate equally many batches, and each example once."""

import json
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

import lazydata as ld
from corpus import write_rows
from launch import run
from lazydata.integrations.lightning import DataModule
from toy import toy_tokenizer


def loaders(stream, batch_size, ranks, strategy=None):
    """Return the validation loader of each rank."""
    found = []
    for rank in range(ranks):
        data = DataModule(batch_size=batch_size, val=stream)
        data.trainer = SimpleNamespace(
            strategy=strategy or FSDPStrategy(),
            lightning_module=torch.nn.Linear(1, 1),
            distributed_sampler_kwargs={"rank": rank, "num_replicas": ranks},
        )
        found.append(data.val_dataloader())
    return found


def steps_of(*arguments):
    return list(zip(*map(list, loaders(*arguments)), strict=True))


def deepspeed(stage):
    strategy = object.__new__(DeepSpeedStrategy)  # Its constructor needs DeepSpeed.
    strategy.config = {"zero_optimization": {"stage": stage}}
    return strategy


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_every_row_comes_once_in_equally_many_batches(tmp_path, ranks, batch_size):
    rows = ld.source(write_rows(tmp_path, [3, 110]))
    for count in *range(ranks, 2 * ranks + 2), 101, 113:
        joins = count < -(-count // (batch_size * ranks)) * ranks
        with pytest.warns(UserWarning, match="exceed the batch size") if joins else nullcontext():
            batches = [batch["id"].tolist() for step in steps_of(rows.take(count), batch_size, ranks) for batch in step]
        assert sorted(id for batch in batches for id in batch) == list(range(count))
        assert all(1 <= len(batch) <= batch_size + joins for batch in batches)


@pytest.mark.filterwarnings("ignore:the last batches")
@pytest.mark.parametrize("batch_size", [1, 4])
def test_split_and_joined_batches_keep_their_task_and_tokens(tmp_path, batch_size):
    def instances(batches):
        return sorted(
            (batch["task"], int(id), tokens[mask.bool()].tolist())
            for batch in batches
            for id, tokens, mask in zip(batch["id"], batch["input_ids"], batch["attention_mask"], strict=True)
        )

    rows, tokenizer = ld.source(write_rows(tmp_path, [7], documents=True)), toy_tokenizer()
    tasks = {"mlm": ld.MLM(tokenizer, max_length=32, mask=0), "sop": ld.SOP(tokenizer, max_length=32, mask=0)}
    mixed = ld.mix({name: rows.build(task, keep=["id"]) for name, task in tasks.items()})
    expected = instances(mixed.batches(batch_size, epochs=1))
    for ranks in 2, 3, 5:
        assert instances(batch for step in steps_of(mixed, batch_size, ranks) for batch in step) == expected


def test_only_sharded_strategies_get_other_batches(tmp_path):
    rows = ld.source(write_rows(tmp_path, [13]))
    for strategy in FSDPStrategy(), ModelParallelStrategy(), deepspeed(3):
        assert len(steps_of(rows, 3, 2, strategy)) == 3
        assert isinstance(loaders(rows, 3, 1, strategy)[0], ld.Loader)
    for strategy in DDPStrategy(), deepspeed(2):
        assert all(isinstance(loader, ld.Loader) for loader in loaders(rows, 3, 2, strategy))


def test_fewer_rows_than_ranks_are_refused_on_every_rank(tmp_path):
    for loader in loaders(ld.source(write_rows(tmp_path, [2])), 4, 3):
        with pytest.raises(ld.LazyDataError, match=r"3 ranks.*only 2 items"):
            list(loader)


def test_an_abandoned_pass_leaves_no_thread_and_the_next_starts_over(tmp_path):
    before = set(threading.enumerate())
    loader, _ = loaders(ld.source(write_rows(tmp_path, [400])), 2, 2)
    assert next(iter(loader))["id"].tolist() == [0, 1]
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "lazydata-prefetch"]
    assert len(list(loader)) == 100
    assert loader.stats()["batches"] == 101


@pytest.mark.slow
def test_fsdp_evaluates_each_example_once_on_two_ranks(tmp_path):
    run("sharded_lightning.py", write_rows(tmp_path / "rows", [13]), tmp_path, ranks=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in "val", "predict", "whole":
        assert sorted(id for batch in first[name] + second[name] for id in batch) == list(range(13))
        assert (len(first[name]) == len(second[name])) == (name != "whole")
    assert first["mean"] == second["mean"] == pytest.approx(6)
    for stream, count in enumerate([13, 3]):
        tested = [id for number, batch in first["test"] + second["test"] if number == stream for id in batch]
        assert sorted(tested) == list(range(count))
