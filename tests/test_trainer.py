import pytest
import transformers

import lazydata as ld
from corpus import ids, take, write_rows
from lazydata.integrations.trainer import Trainer, TrainerMixin
from recorder import Recorder


@pytest.fixture
def stream(tmp_path):
    return ld.source(write_rows(tmp_path / "rows", [12])).shuffle(5)


def train(out, dataset, kind=Trainer, resume=None, **options):
    settings = {"max_steps": 10, "save_steps": 1, "per_device_train_batch_size": 4, "use_cpu": True, "report_to": []}
    model = Recorder()
    kind(model, transformers.TrainingArguments(out, **settings | options), train_dataset=dataset).train(resume)
    return model.seen


@pytest.mark.parametrize("options", [{}, {"epochs": 1}, {"steps": 3}])
@pytest.mark.parametrize("verb", ["batches", "samples"])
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
