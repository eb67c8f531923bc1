"""What a second and a third `for batch in loader` give."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lazydata as ld
from corpus import ids, stored, take, write_rows
from lazydata.feed.loader import LoaderView

pytestmark = pytest.mark.filterwarnings("ignore:.*(work is repeated|worker processes in total|set_vital)")
FINITE = [{"epochs": 1}, {"steps": 8}]


@pytest.fixture
def plain(tmp_path):
    return ld.source(write_rows(tmp_path, [120, 80]))


@pytest.fixture
def rows(plain):
    return plain.shuffle(30)


def in_epoch(rows, epoch, count=None, **options):
    loader = rows.batches(5, **options)
    loader.set_epoch(epoch)
    return take(loader, count)


def test_each_completed_pass_is_the_next_epoch(rows):
    loader = rows.batches(5, epochs=1)
    passes = [take(loader) for _ in range(3)]
    assert passes == [in_epoch(rows, epoch, epochs=1) for epoch in range(3)]
    assert len({tuple(ids(batches)) for batches in passes}) == 3


@pytest.mark.parametrize("count", [None, 8], ids=["to its end", "to its last batch"])
@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2}, {"rank": 2, "world_size": 3, "lanes": 4}])
def test_each_completed_pass_is_the_next_steps(rows, ranks, count):
    loader = rows.batches(5, steps=8, **ranks)
    assert [batch for _ in range(3) for batch in take(loader, count)] == take(rows.batches(5, **ranks), 24)


def test_samples_go_on_too(rows):
    loader = rows.samples(5, steps=8)
    assert take(loader) + take(loader) == take(rows.samples(5), 80)


@pytest.mark.parametrize("options", FINITE)
def test_an_abandoned_pass_does_not_move_the_loader(rows, options):
    loader, unbroken = rows.batches(5, **options), rows.batches(5, **options)
    for _ in range(3):
        expected = take(unbroken)
        assert take(loader, 3) == expected[:3]
        iter(loader)
        assert take(loader) == expected


@pytest.mark.parametrize("options", FINITE)
def test_set_epoch_wins(rows, options):
    loader = rows.batches(5, **options)
    for epoch in 0, 0, 1, 2, 2, 1:
        loader.set_epoch(epoch)
        assert take(loader) == in_epoch(rows, epoch, **options)
    assert take(loader) != take(loader) != in_epoch(rows, 1, **options)
    loader.set_epoch(1)
    assert take(loader) == in_epoch(rows, 1, **options)


@pytest.mark.parametrize("options", FINITE)
def test_a_loader_repeats_if_it_is_unshuffled_or_in_an_earlier_order(plain, rows, options):
    for loader in plain.batches(5, **options), rows.take(50).batches(5, **options), rows.batches(5, order=2, **options):
        assert take(loader) == take(loader)
        assert loader.state_dict()["epoch"] == 0


@pytest.mark.parametrize("options", FINITE)
@pytest.mark.parametrize("done", [1, 8])
def test_a_state_from_a_later_pass_gives_its_rest_and_then_the_next(rows, options, done):
    unbroken, first, second = (rows.batches(5, **options) for _ in range(3))
    passes = [take(unbroken) for _ in range(3)]
    take(first)
    take(first, done)
    second.load_state_dict(stored(first.state_dict()))
    assert [take(second), take(second)] == [passes[1][done:], passes[2]]


@pytest.mark.parametrize("options", FINITE)
def test_a_finished_run_stays_finished_for_one_pass(rows, options):
    first, second = (rows.batches(5, **options) for _ in range(2))
    take(first)
    second.load_state_dict(stored(first.state_dict()))
    assert [take(second), take(second)] == [[], take(first)]


def test_a_later_pass_of_steps_goes_on_with_other_ranks_and_weights(plain):
    def loaders(ranks, weight):
        stream = ld.mix({"a": plain, "b": plain}, weights={"a": 1, "b": weight}).shuffle(30)
        return [stream.batches(5, steps=6, rank=rank, world_size=ranks, lanes=6) for rank in range(ranks)]

    for loader in (pair := loaders(2, 1)):
        take(loader)
        take(loader, 3)
    state = ld.merge_states([loader.state_dict() for loader in pair])
    for weight in 1, 2:
        for loader in loaders(3, weight):
            loader.load_state_dict(state, allow=["weights"])
            assert [len(take(loader)) for _ in range(2)] == [4, 6]
    with pytest.raises(ld.LazyDataError, match="checksum"):
        pair[0].load_state_dict(state | {"pass_slot": 0})


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("options", FINITE)
@pytest.mark.slow
def test_workers_agree_on_a_new_epoch_for_each_pass(rows, options, persistent):
    loader = rows.batches(5, **options)
    batches = DataLoader(loader, None, num_workers=2, persistent_workers=persistent)
    for epoch, count in enumerate([None, 1, None]):
        torch.manual_seed(0)  # Every pass's workers get the same seeds.
        assert take(batches, count) == in_epoch(rows, epoch, count, **options)
    for named, epoch in (0, 0), (0, 0), (None, 1), (7, 7), (None, 8):
        if named is not None:
            loader.set_epoch(named)
        assert take(batches) == in_epoch(rows, epoch, **options)
    assert take(loader) == in_epoch(rows, 9, **options)


def test_new_workers_give_an_endless_loader_a_new_order(rows, plain):
    loader = rows.batches(5)
    for epoch, workers in enumerate([2, 2, 1, 4]):
        assert take(DataLoader(loader, None, num_workers=workers), 6) == in_epoch(rows, epoch, 6)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [3, None])
def test_stateful_dataloader_goes_on_from_a_later_pass(rows, workers, done):
    first, second = (StatefulDataLoader(rows.batches(5, epochs=1), None, num_workers=workers) for _ in range(2))
    take(first)
    take(first, done)
    second.load_state_dict(first.state_dict())
    if done:
        assert take(second) == in_epoch(rows, 1, epochs=1)[done:]
    assert take(second) == in_epoch(rows, 2, epochs=1)


def test_a_resume_on_fewer_ranks_that_leaves_no_steps_says_so(rows):
    for loader in (pair := [rows.batches(5, steps=10, rank=rank, world_size=2) for rank in range(2)]):
        take(loader, 6)
    state, alone = ld.merge_states([loader.state_dict() for loader in pair]), rows.batches(5, steps=10)
    with pytest.warns(UserWarning, match="taken 12 batches in all, so none is left of steps=10"):
        alone.load_state_dict(state)
    assert take(alone) == []


def test_a_bookmark_gives_the_state_of_its_own_moment(rows):
    loader = rows.batches(5, epochs=1)
    moments = [(LoaderView(loader).bookmark(), loader.state_dict()) for _ in range(2) for _ in loader]
    assert len(moments) == 80 and all(bookmark() == state for bookmark, state in moments)
