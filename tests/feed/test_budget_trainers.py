"""Under a token budget, trainers weight each batch by its labels, and resume exactly."""

import json

import lightning
import pytest
import transformers

from corpus import write_jsonl
from jobs import budget_step
from launch import run
from lazydata.integrations.lightning import DataModule
from lazydata.integrations.trainer import Trainer
from toy import chat

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def folder(tmp_path):
    texts = ["ba " * (1 + number * 7 % 23) for number in range(120)]
    write_jsonl(tmp_path / "classify.jsonl", [{"text": text, "label": int(len(text) > 20)} for text in texts])
    write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat("ke", text)} for text in texts])
    return tmp_path


def test_accumulated_batches_give_the_step_of_one_large_batch(folder):
    found = budget_step.errors(folder, 1)
    assert len(found) == 5 and max(found.values()) < 1e-3, found


def test_so_do_those_of_two_ranks(folder):
    run("budget_step.py", folder, ranks=2)
    for rank in range(2):
        found = json.loads((folder / f"{rank}.json").read_text())
        assert len(found) == 5 and max(found.values()) < 1e-3, found


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_each_epoch_has_every_row_and_a_run_resumes_exactly(folder, framework):
    def train(checkpoint=None):
        stream, model = budget_step.stream_and_model(folder / "classify.jsonl", "classify")
        seen = []
        model.register_forward_pre_hook(lambda _, __, batch: seen.append(batch["input_ids"].tolist()), with_kwargs=True)
        if framework == "trainer":
            options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 3, "use_cpu": True}
            arguments = transformers.TrainingArguments(folder, report_to=[], **options)
            Trainer(model, arguments, train_dataset=stream, max_tokens=96).train(checkpoint)
        else:
            saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3)
            options = {"max_epochs": 2, "accumulate_grad_batches": 2, "logger": False, "callbacks": [saver]}
            trainer = lightning.Trainer(accelerator="cpu", **options)
            trainer.fit(budget_step.Module(model), datamodule=DataModule(stream, max_tokens=96), ckpt_path=checkpoint)
        return seen

    unbroken = train()
    assert sum(map(len, unbroken[: len(unbroken) // 2])) == sum(map(len, unbroken[len(unbroken) // 2 :])) == 120
    assert train(str(folder / {"trainer": "checkpoint-3", "lightning": "step=3.ckpt"}[framework])) == unbroken[6:]
