from contextlib import closing

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node

import lazydata as ld
from lazydata.base.errors import LazyDataError
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source
from reading import ROWS, read, rows_of


def table():
    return datasets.Dataset.from_list(ROWS * 5)


def generate(shards):
    for shard in shards:
        yield from ROWS[shard::4]


def generated():
    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": [0, 1, 2, 3]})


KINDS = {
    "table": table,
    "selected": lambda: table().shuffle(seed=1).select(range(3, 2200, 2)),
    "transformed": lambda: table().with_transform(lambda rows: {"length": [len(text) for text in rows["text"]]}),
    "interleaved": lambda: datasets.interleave_datasets([table(), table().select(range(90))], [0.7, 0.3], seed=0),
    "generated": generated,
    "mapped": lambda: table().to_iterable_dataset(3).map(lambda row: {"n": 1}).filter(lambda row: row["id"] % 3),
    "streams": lambda: datasets.interleave_datasets([generated(), generated().skip(9)], [0.5, 0.5], seed=0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_that_the_object_gives(kind):
    dataset = KINDS[kind]()
    expected = list(dataset)
    assert read(dataset) == expected
    with closing(Session()) as session:
        reader = make_source(dataset).open(session, None)
        shares = [row for lane in range(3) for row in rows_of(reader, slice(lane, None, 3))]
    assert sorted(map(str, shares)) == sorted(map(str, expected))


class EveryOtherRow(torch.utils.data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        with closing(Session()) as session:
            share = slice(torch.utils.data.get_worker_info().id, None, 2)
            yield [row["id"] for row in rows_of(self.source.open(session, ["id"]), share)]


def nested(inner):
    yield from inner


@pytest.mark.parametrize(
    "make", [generated, lambda: datasets.IterableDataset.from_generator(nested, gen_kwargs={"inner": generated()})]
)
def test_a_worker_sees_every_row_of_an_iterable(make):
    loader = torch.utils.data.DataLoader(EveryOtherRow(make_source(make())), batch_size=None, num_workers=2)
    assert sorted(row for share in loader for row in share) == list(range(len(ROWS)))


@pytest.mark.parametrize("make", [table, generated])
def test_columns_and_splits(make):
    assert read(make().with_format("torch"), columns={"id": "n"})[0] == {"n": 0}
    assert read(make(), only=[]) == [{}] * len(list(make()))
    with pytest.raises(LazyDataError, match=r"Dataset.* no column 'body'.*\['id', 'text'\]"):
        read(make(), only=["body"])
    splits = (datasets.DatasetDict if make is table else datasets.IterableDatasetDict)({"test": make()})
    assert read(splits, split="test") == list(make())
    with pytest.raises(LazyDataError, match=r"no split 'train'.*\['test'\]"):
        read(splits)


def test_a_generator_that_fails_is_named_with_its_cause():
    def failing():
        yield from ROWS[:70]
        raise KeyError("gone")

    with pytest.raises(LazyDataError, match=r"KeyError\('gone'\) in rows 64 to") as caught:
        read(datasets.IterableDataset.from_generator(failing))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("kind", ["streams", "mapped", "generated"])
def test_two_passes_over_an_iterable_do_not_disturb_each_other(kind):
    dataset = KINDS[kind]()
    expected = list(dataset)
    with closing(Session()) as session:
        first, second = (make_source(dataset).open(session, None).read(0, 0, slice(0, None)) for _ in range(2))
        head = next(first).to_pylist()
        assert [row for batch in second for row in batch.to_pylist()] == expected
        assert head + [row for batch in first for row in batch.to_pylist()] == expected


def test_the_description_tells_orders_apart_but_not_places(tmp_path):
    table().save_to_disk(tmp_path)
    described = make_source(table()).describe()
    assert make_source(datasets.load_from_disk(tmp_path)).describe() == described
    assert make_source(table().shuffle(seed=0)).describe() != described
    assert make_source(table().select([])).describe()["rows"] == 0


def test_a_dataset_that_is_one_ranks_share_already_is_refused():
    whole = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(2)
    assert len(list(ld.source(split_dataset_by_node(whole, 0, 1)))) == 8
    with pytest.raises(ld.LazyDataError, match="without split_dataset_by_node"):
        list(ld.source(split_dataset_by_node(whole, 0, 2)))
