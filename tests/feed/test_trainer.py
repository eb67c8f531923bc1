import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

import lazydata as ld
from corpus import ids, take, write_jsonl, write_rows
from launch import run
from lazydata.integrations.trainer import Trainer, TrainerMixin
from recorder import Echo, Recorder
from toy import chat_tokenizer, toy_tokenizer


@pytest.fixture
def stream(tmp_path):
    return ld.source(write_rows(tmp_path / "rows", [12])).shuffle(5, max_bytes=10**6)


def train(out, dataset, kind=Trainer, resume=None, **options):
    settings = {"max_steps": 10, "save_steps": 1, "per_device_train_batch_size": 4, "use_cpu": True, "report_to": []}
    model = Recorder()
    kind(model, transformers.TrainingArguments(out, **settings | options), train_dataset=dataset).train(resume)
    return model.seen


@pytest.mark.parametrize("options", [{}, {"epochs": 1}, {"steps": 3}])
@pytest.mark.parametrize("verb", ["batches", "samples"])
@pytest.mark.slow
def test_trainer_resumes_in_any_epoch(tmp_path, stream, verb, options):
    def loader():
        return getattr(stream, verb)(4, lanes=1, **options)

    unbroken = train(tmp_path, loader())
    assert len(unbroken) == 40
    assert unbroken[:12] != unbroken[12:24]
    for step in 2, 3, 7:
        assert train(tmp_path / "again", loader(), resume=str(tmp_path / f"checkpoint-{step}")) == unbroken[4 * step :]


def test_the_mixin_takes_a_stream_with_the_arguments_seed(tmp_path, stream):
    class Own(TrainerMixin, transformers.Trainer):
        pass

    assert train(tmp_path, stream, Own, data_seed=5) == ids(take(stream.batches(4, seed=5), 10))


def test_plain_trainer_resumes_by_replay(tmp_path, stream):
    unbroken = train(tmp_path, stream.samples(), transformers.Trainer)
    assert train(tmp_path, stream.samples(), transformers.Trainer, str(tmp_path / "checkpoint-7")) == unbroken[28:]
    with pytest.raises(ld.LazyDataError, match="ignore_data_skip"):
        train(tmp_path, stream, resume=str(tmp_path / "checkpoint-7"))


def evaluator(out, **datasets):
    settings = {"max_steps": 4, "eval_steps": 2, "per_device_eval_batch_size": 5, "learning_rate": 0, "report_to": []}
    strategy = "steps" if datasets else "no"
    arguments = transformers.TrainingArguments(
        out, eval_strategy=strategy, save_strategy="no", use_cpu=True, **settings
    )
    return Trainer(Echo(), arguments, **datasets)


def test_each_evaluation_reads_a_stream_or_finite_loader_once(tmp_path, stream):
    rows = ld.source(tmp_path / "rows")
    held_out = {"stream": rows, "batches": rows.batches(3, epochs=1), "samples": rows.samples(10, steps=1)}
    trainer = evaluator(tmp_path, train_dataset=stream, eval_dataset=held_out)
    trainer.train()
    for name, loss in {"stream": 5.5, "batches": 5.5, "samples": 4.5}.items():
        key = f"eval_{name}_loss"
        assert [entry[key] for entry in trainer.state.log_history if key in entry] == pytest.approx([loss, loss])
    for given in stream, stream.batches(3, epochs=1):
        assert trainer.predict(given).predictions[:, 0].tolist() == list(range(12))


def test_an_endless_evaluation_is_refused(tmp_path, stream):
    with pytest.raises(ld.LazyDataError, match="endless"):
        evaluator(tmp_path).evaluate(stream.batches(4))


@pytest.mark.slow
def test_two_ranks_predict_every_row_once(tmp_path):
    run("predict.py", write_rows(tmp_path / "rows", [19]), tmp_path, ranks=2)
    for rank in range(2):
        plain, shuffled, loss, has_label = json.loads((tmp_path / f"{rank}.json").read_text())
        assert plain == shuffled == list(range(19)) and loss == pytest.approx(9)
        assert has_label == [True] * 4


@pytest.mark.parametrize(("kind", "expected"), [("sp", [0, 1, 2, 3]), ("tp", [0, 0, 1, 1]), ("cp", [0, 0, 1, 1])])
def test_only_ranks_that_take_the_same_batch_are_given_it(kind, expected):
    sizes = {f"get_{own}_size": (lambda own=own: 2 if own == kind else 1) for own in ("tp", "cp", "sp")}
    trainers = (SimpleNamespace(args=SimpleNamespace(process_index=rank, world_size=4), **sizes) for rank in range(4))
    assert [TrainerMixin._data_ranks(trainer).consumer.number for trainer in trainers] == expected


@pytest.mark.slow
def test_epochs_of_a_stream_are_counted(tmp_path, stream):
    options = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 5}
    seen = train(tmp_path, stream, **options)
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12)) and seen[:12] != seen[12:]
    for step, done in (2, 10), (3, 12), (4, 17):
        assert train(tmp_path / "again", stream, resume=str(tmp_path / f"checkpoint-{step}"), **options) == seen[done:]
    with pytest.raises(ld.LazyDataError, match="set max_steps"):
        train(tmp_path, stream.batches(4), **options)


def test_the_weights_of_a_mix_hold_in_counted_epochs(tmp_path, stream):
    more = ld.source(write_rows(tmp_path / "more", [36], first=100))
    seen = train(tmp_path, ld.mix({"a": stream, "b": more}), max_steps=-1, num_train_epochs=1, save_strategy="no")
    assert len(seen) == 48 and sum(id < 100 for id in seen) == 24


def test_a_state_that_was_loaded_into_samples_is_kept(tmp_path, stream):
    loader, resumed = stream.samples(4), stream.samples(4)
    take(loader, 8)
    resumed.load_state_dict(loader.state_dict())
    assert train(tmp_path, resumed, save_strategy="no") == [int(sample["id"]) for sample in take(loader, 40)]


def test_a_collator_is_used_on_rows_and_refused_for_built_batches(tmp_path, stream):
    kind = partial(Trainer, data_collator=lambda rows: {"id": torch.tensor([-row["id"] for row in rows])})
    assert train(tmp_path, stream, kind) == [-id for id in train(tmp_path, stream)]
    with pytest.raises(ld.LazyDataError, match=r"data_collator would not be used.*samples"):
        train(tmp_path, stream.build(ld.MLM(toy_tokenizer())), kind)
    padding = transformers.DataCollatorWithPadding(toy_tokenizer(), pad_to_multiple_of=8)
    with pytest.raises(ld.LazyDataError, match="data_collator would not be used"):
        train(tmp_path, stream.build(ld.MLM(toy_tokenizer())), partial(Trainer, data_collator=padding))


@pytest.mark.parametrize("options", [{}, {"max_steps": -1, "num_train_epochs": 2}])
def test_a_stream_is_shuffled_and_resumes_and_a_loader_keeps_its_order(tmp_path, stream, options):
    rows = ld.source(tmp_path / "rows")
    seen = train(tmp_path, rows, **options)
    assert seen == train(tmp_path / "shuffled", rows.shuffle(10_000), **options) and seen[:12] != list(range(12))
    assert train(tmp_path / "again", rows, resume=str(tmp_path / "checkpoint-2"), **options) == seen[8:]
    assert train(tmp_path / "loader", rows.batches(4, steps=3), **options)[:12] == list(range(12))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_run_that_began_in_file_order_goes_on_in_it(tmp_path, stream, order):
    rows = ld.source(tmp_path / "rows")
    unbroken = train(tmp_path, rows.batches(4, seed=42, order=order))
    assert train(tmp_path / "again", rows, resume=str(tmp_path / "checkpoint-2")) == unbroken[8:]


def test_the_epochs_of_a_stored_run_are_counted_in_its_own_order(tmp_path):
    rows = [{"id": id, "prompt": "ka", "completion": " ko" * (id % 3)} for id in range(12)]
    stream = ld.source(write_jsonl(tmp_path / "rows.jsonl", rows)).build(ld.Chat(chat_tokenizer()), keep=["id"])
    assert stream.count() == 8
    with pytest.warns(UserWarning, match="goes on as it began"):
        options = {"max_steps": -1, "num_train_epochs": 2}
        train(tmp_path, stream.batches(4, seed=42, epochs=1, order=2), max_steps=1)
        resumed = train(tmp_path / "again", stream, resume=str(tmp_path / "checkpoint-1"), **options)
    assert resumed == [*range(4, 12), *range(12)]


def test_every_source_of_a_mix_is_shuffled_and_a_schedule_holds(tmp_path, stream):
    more = ld.source(write_rows(tmp_path / "more", [400], first=100))
    for first in stream, ld.source(tmp_path / "rows"):
        mixed = ld.mix({"a": first, "b": more}, weights={"a": 1, "b": 0}, schedule={32: {"a": 0, "b": 1}})
        seen = train(tmp_path, mixed, max_steps=16, save_strategy="no")
        assert max(seen[:32]) < 100 <= min(seen[32:])
        assert all(max(seen[start : start + 4]) - min(seen[start : start + 4]) > 9 for start in range(32, 64, 4))


def test_predictions_that_would_not_line_up_with_the_rows_are_refused(tmp_path, stream):
    rows = ld.source(tmp_path / "rows").map(lambda row: {"text": None if row["id"] == 3 else "ka"})
    with pytest.raises(ld.LazyDataError, match=r"'null_rows': 1.* would not line up"):
        evaluator(tmp_path).predict(rows.build(ld.Classify(toy_tokenizer(), labels=["a"], label=None), keep=["id"]))
