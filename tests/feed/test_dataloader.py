import copy
import pickle
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import DataCollatorForLanguageModeling

import lazydata as ld
from corpus import ids, take, write_rows
from lazydata.feed.parcel import Parcel
from toy import toy_documents, toy_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*(work is repeated|worker processes in total|set_vital)")


@pytest.fixture
def rows(tmp_path):
    return ld.source(write_rows(tmp_path / "rows", [120, 80])).shuffle(30)


@pytest.fixture
def documents(tmp_path):
    return ld.source(write_rows(tmp_path / "documents", [40, 40], documents=True))


@pytest.mark.parametrize(("workers", "context"), [(0, None), (1, "fork"), (2, "fork"), (3, "fork"), (2, "spawn")])
@pytest.mark.slow
def test_workers_give_the_parents_batches(documents, workers, context):
    stream = documents.map(lambda row: {"text": row["text"][:400]}).build(
        ld.SOP(toy_tokenizer("unigram"), max_length=48)
    )
    expected = take(stream.shuffle(20).batches(4), 20)
    loader = stream.shuffle(20).batches(4)
    take(loader, 5)  # Tokenizes in the parent, and leaves the workers an odd slot to start from.
    assert take(DataLoader(loader, None, num_workers=workers, multiprocessing_context=context), 15) == expected[5:]


@pytest.mark.slow
def test_a_spawned_workers_tokenizer_gives_the_parents_ids(tmp_path, pretrained):
    pq.write_table(
        pa.table({"text": ["One ggggg here. And ---------- there. Last ggggg."] * 4}), tmp_path / "a.parquet"
    )
    loader = ld.source(tmp_path).build(ld.SOP(pretrained("google-t5/t5-small"), mask=0)).batches(2, epochs=1)
    assert take(DataLoader(loader, None, num_workers=1, multiprocessing_context="spawn")) == take(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_go_through_a_transformers_collator(documents, workers):
    tokenizer = toy_tokenizer()
    stream = documents.build(ld.SOP(tokenizer, max_length=48, mask=0)).shuffle(20)
    collator = DataCollatorForLanguageModeling(tokenizer)
    batches = DataLoader(stream.samples(4, steps=6), 4, collate_fn=collator, num_workers=workers)
    assert len(batches) == 6
    for batch, expected in zip(batches, stream.batches(4, steps=6), strict=True):
        assert torch.equal(torch.where(batch["labels"] < 0, batch["input_ids"], batch["labels"]), expected["input_ids"])
        assert torch.equal(batch["sentence_order_label"], expected["sentence_order_label"])


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pin_memory(rows):
    batch = next(iter(DataLoader(rows.batches(4), None, pin_memory=True)))
    assert batch["id"].is_pinned() == torch.accelerator.is_available()
    assert batch["text"] == take(rows.batches(4), 1)[0]["text"]


def test_every_reader_gets_data_from_a_single_row_group(tmp_path):
    one = ld.source(write_rows(tmp_path / "one", [400], group=400))
    eight = ld.source(write_rows(tmp_path / "eight", [150] * 8, first=400))
    mixed = ld.mix({"one": one, "eight": eight}, weights={"one": 1, "eight": 3})
    stream = mixed.map(lambda row: {"worker": get_worker_info().id})
    seen = []
    for rank in range(2):
        loader = stream.batches(20, epochs=1, lanes=4, rank=rank, world_size=2, tail="uneven")
        batches = take(DataLoader(loader, None, num_workers=2))
        assert Counter(batch["worker"][0] for batch in batches).keys() == {0, 1}
        assert all(4 <= sum(id < 400 for id in batch["id"]) <= 6 for batch in batches[:20])
        seen += ids(batches)
    assert sorted(seen) == list(range(1600))


def test_masks_differ_between_workers_and_epochs(tmp_path):
    pq.write_table(pa.table({"text": toy_documents(1) * 2}), tmp_path / "same.parquet")
    stream = ld.source(tmp_path).build(ld.SOP(toy_tokenizer()))

    def labels():
        return [
            str(batch["labels"])
            for batch in take(DataLoader(stream.batches(1, epochs=2, lanes=2), None, num_workers=2))
        ]

    assert len(set(first := labels())) == len(first) >= 4
    assert labels() == first


@pytest.mark.parametrize("persistent", [False, True])
def test_set_epoch_reaches_workers(rows, persistent):
    loader = rows.batches(5, epochs=1)
    batches, orders = DataLoader(loader, None, num_workers=2, persistent_workers=persistent), []
    for epoch in 0, 1, 0:
        loader.set_epoch(epoch)
        orders.append(ids(batches))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(200))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaded_state_applies_once_in_workers(rows, persistent):
    first, loader = rows.batches(5, steps=20), rows.batches(5, steps=20)
    unbroken = take(rows.batches(5, steps=20))
    take(first, 7)
    loader.load_state_dict(first.state_dict())
    batches = DataLoader(loader, None, num_workers=2, persistent_workers=persistent)
    assert take(batches) == unbroken[7:]
    first.set_epoch(1)
    assert take(batches) == take(first)
    first.set_epoch(0)
    take(first, 7)
    with pytest.raises(ld.LazyDataError, match="StatefulDataLoader"):
        loader.state_dict()
    loader.load_state_dict(first.state_dict())
    if persistent:
        with pytest.raises(ld.LazyDataError, match="make a new DataLoader"):
            take(batches)
    else:
        assert take(batches) == unbroken[7:]


@pytest.mark.parametrize("workers", [0, 2, 3])
@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("options", [{}, {"epochs": 1, "rank": 1, "world_size": 2, "tail": "repeat"}])
@pytest.mark.slow
def test_stateful_dataloader_resumes(rows, workers, samples, options):
    def make():
        loader = rows.samples(2, **options) if samples else rows.batches(3, **options)
        return StatefulDataLoader(loader, 3 if samples else None, num_workers=workers)

    unbroken = take(make(), 40)
    for done in 1, 14:
        first, second = make(), make()
        take(first, done)
        second.load_state_dict(first.state_dict())
        assert take(second, 40 - done) == unbroken[done:]


def test_a_pickled_loader_goes_on_from_the_same_place(rows):
    loader = rows.filter(lambda row: row["id"] % 2).batches(4)
    take(loader, 9)
    assert take(pickle.loads(pickle.dumps(loader)), 9) == take(loader, 9)


def test_shared_lanes_are_warned_of(rows):
    with pytest.warns(UserWarning, match="repeated 3 times"):
        iter(rows.batches(4, lanes=8, rank=0, world_size=3))


def test_a_copy_of_a_loader_has_its_own_position(tmp_path):
    (tmp_path / "rows.txt").write_text("\n".join(map(str, range(20))))
    with ld.source(tmp_path).batches(2) as loader:
        loader.unpicklable = threading.Lock()
        batches = iter(loader)
        next(batches)
        with copy.copy(loader) as twin:
            assert next(batches)["text"] == next(iter(twin))["text"] == ["2", "3"]
        assert next(batches)["text"] == ["4", "5"]
        assert next(iter(pickle.loads(pickle.dumps(loader))))["text"] == ["6", "7"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("tail", [None, "repeat", "uneven"])
def test_an_empty_stream_is_an_error_but_an_empty_share_is_not(tmp_path, workers, tail):
    ranks = {"rank": 1, "world_size": 2, "tail": tail} if tail else {}

    def batches(rows):
        loader = ld.source(write_rows(tmp_path / str(rows), [rows])).batches(4, epochs=1, **ranks)
        return take(DataLoader(loader, batch_size=None, num_workers=workers))

    with pytest.raises(ld.LazyDataError, match="the stream is empty"):
        batches(0)
    assert set(ids(batches(1))) <= {0}


def test_a_batch_leaves_a_worker_as_it_was():
    values = {
        "ids": torch.tensor([[0, 65535], [7, 9]]),
        "labels": torch.tensor([[-100, 65535], [7, 9]]),
        "same": torch.tensor([[0, 65535], [7, 9]]),
        "rows": torch.arange(3).repeat(4, 1),
        "ends alike": torch.tensor([1, 300, 1], dtype=torch.int32),
        "extremes": torch.tensor([-(2**63), 2**63 - 1]),
        "strided": torch.arange(12).view(3, 4).T,
        "empty": torch.zeros(2, 0, dtype=torch.int64),
        "scalar": torch.tensor(5),
        "floats": torch.tensor([0.5]),
    }
    arrived = pickle.loads(pickle.dumps(copy.copy(Parcel(values | {"task": "a"}))))
    assert type(arrived) is dict and arrived.pop("task") == "a"
    torch.testing.assert_close(arrived, values, rtol=0, atol=0)
    arrived["ids"] += 1
    assert arrived["same"].equal(values["same"])
