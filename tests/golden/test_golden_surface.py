"""What releases made public is still there and compatible. Additions are fine."""

import numpy as np
import pytest
from torch.utils.data import IterableDataset

import lazydata as ld
from golden_cases import CASES, expected, resumed, rows, state_of, tokenizer
from golden_corpus import corpus
from golden_surface import arguments, flags, public
from lazydata.export import TokenStore, export_tokens

pytestmark = pytest.mark.xdist_group("golden")
SURFACE = expected("surface")
RELEASES = {"first": SURFACE, "third": expected("surface_third")}


def of_each_release(part):
    return [(release, name) for release, surface in RELEASES.items() for name in surface[part]]


@pytest.mark.parametrize(("release", "name"), of_each_release("names"))
def test_a_public_name(release, name):
    found, recorded = public(name), RELEASES[release]["names"][name]
    if recorded is None:  # It is not called, or not by users.
        return
    present = {argument["name"]: argument | {"place": place} for place, argument in enumerate(arguments(found))}
    for place, old in enumerate(recorded):
        if old["kind"].startswith("VAR_"):
            assert old["kind"] in [argument["kind"] for argument in present.values()]
            continue
        new = present.pop(old["name"])
        assert new["kind"] == old["kind"]
        assert old["kind"] == "KEYWORD_ONLY" or new["place"] == place
        assert "default" not in old or new.get("default") == old["default"]
    assert all("default" in new or new["kind"].startswith("VAR_") for new in present.values())


@pytest.mark.parametrize(("release", "command"), of_each_release("commands"))
def test_the_flags_of_a_command(release, command):
    found, recorded = flags(command.removeprefix("lazydata")), RELEASES[release]["commands"][command]
    count = len(recorded["arguments"])
    assert found["arguments"][:count] == recorded["arguments"]
    for name, old in recorded["flags"].items():
        new = found["flags"].pop(name)
        assert new["takes a value"] == old["takes a value"], name
        assert set(new["choices"]) >= set(old["choices"]), name
        assert old["required"] or (not new["required"] and old["default"] in (None, new["default"])), name
    assert not any(new["required"] for new in [*found["arguments"][count:], *found["flags"].values()])


def test_the_options_of_a_source(tmp_path):
    ld.source("owner/name", token="none", patience=5, cache=tmp_path, cache_bytes=1 << 30)
    ld.source("memory://rows.jsonl", storage_options={}, on_error="skip", max_errors=3)
    ld.source("./rows.json", encoding="utf-8", field="rows")
    ld.source("./rows.txt", unit="paragraph")
    ld.source("./rows.csv", delimiter=";", skip_lines=1, header=["a"], quoted=False)


def test_the_public_types():
    assert isinstance(ld.__version__, str)
    assert isinstance(rows("names"), ld.Stream)
    assert isinstance(rows("names").batches(1), ld.Loader)
    assert issubclass(ld.Loader, IterableDataset)
    assert issubclass(ld.RowError, ld.LazyDataError)
    assert all(issubclass(task, ld.Task) for task in (ld.SOP, ld.MLM, ld.Causal, ld.QA, ld.Seq2Seq))
    assert isinstance(ld.Encoder(tokenizer("bpe")).path, str)


def test_the_keys_of_the_statistics():
    with resumed(CASES["recipe-pairs"], expected("order")["recipe-pairs"]["start"]) as loader:
        next(iter(loader))
        stats = loader.stats()
    assert set(stats) >= set(SURFACE["stats"])
    assert set(stats["sources"]["wiki"]) >= set(SURFACE["stats of a source"])


@pytest.mark.parametrize(("world_size", "shuffled", "plain"), [(1, 8, 1), (3, 9, 3), (16, 16, 16)])
def test_the_default_number_of_lanes(world_size, shuffled, plain):
    """A state carries its lane count, so no stored one can pin this."""
    for stream, lanes in (rows("names").shuffle(10), shuffled), (rows("names"), plain):
        states = [state_of(stream.batches(1, rank=rank, world_size=world_size)) for rank in range(world_size)]
        assert len(ld.merge_states(states)["lanes"]) == lanes


def test_a_stored_token_store(tmp_path):
    stored, recorded = TokenStore(corpus() / "store" / "tokens_ids.npy"), SURFACE["token store"]
    assert [len(stored), stored.tokenizer_size, stored.tokenizer_fingerprint, stored[-1].tolist()] == recorded

    done = export_tokens(rows("wiki.jsonl"), tokenizer("wordpiece"), tmp_path, words=str.split)
    ids = np.load(corpus() / "store" / "tokens_ids.npy")
    assert (done.rows, done.tokens, done.dropped) == (len(stored), len(ids), SURFACE["dropped by the export"])
    np.testing.assert_array_equal(np.load(done.path), ids, strict=True)
    with np.load(corpus() / "store" / "tokens_idx.npz") as old, np.load(tmp_path / "tokens_idx.npz") as new:
        for name in old:
            np.testing.assert_array_equal(new[name], old[name], strict=True)
