"""One optimizer step under a token budget, through each trainer, beside the same step as one large batch."""

import json
import sys
from itertools import islice
from pathlib import Path

import lightning
import torch
import transformers

import lazydata as ld
from lazydata.integrations.lightning import DataModule
from lazydata.integrations.trainer import Trainer
from toy import chat_tokenizer, tiny_llama, toy_tokenizer

BUDGET, ACCUMULATED = 96, 3
SETTINGS = {"max_steps": 1, "gradient_accumulation_steps": ACCUMULATED, "max_grad_norm": 0, "learning_rate": 1.0}
SETTINGS |= {"optim": "sgd", "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "seed": 0}


def stream_and_model(path, task):
    torch.manual_seed(0)
    if task == "chat":
        return ld.source(path).build(ld.Chat(chat_tokenizer())).shuffle(), tiny_llama(chat_tokenizer())
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=600, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    stream = ld.source(path).build(ld.Classify(toy_tokenizer(), labels=[0, 1])).shuffle()
    return stream, transformers.BertForSequenceClassification(config)


def as_one_batch(stream, model, ranks):
    batches = list(islice(stream.batches(max_tokens=BUDGET, lanes=ranks, rank=0, world_size=1), ACCUMULATED * ranks))
    assert len({len(batch["labels"]) for batch in batches}) > 1
    joined = {}
    for name in batches[0]:
        rows = [row for batch in batches for row in batch[name]]
        filler = -100 if name == "labels" else 0
        joined[name] = torch.nn.utils.rnn.pad_sequence(rows, True, filler) if rows[0].ndim else torch.stack(rows)
    model(**joined).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()


def with_trainer(stream, model, ranks, out):
    arguments = transformers.TrainingArguments(out, ddp_backend="gloo" if ranks > 1 else None, **SETTINGS)
    Trainer(model, arguments, train_dataset=stream, max_tokens=BUDGET).train()


def with_trl(stream, model, ranks, out):
    import trl

    from lazydata.integrations.trl import SFTTrainer

    settings = trl.SFTConfig(out, ddp_backend="gloo" if ranks > 1 else None, **SETTINGS)
    SFTTrainer(model, settings, train_dataset=stream, processing_class=chat_tokenizer(), max_tokens=BUDGET).train()


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def with_lightning(stream, model, ranks, out):
    options = {"max_steps": 1, "accumulate_grad_batches": ACCUMULATED, "logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, default_root_dir=out, **options)
    trainer.fit(Module(model), datamodule=DataModule(stream, max_tokens=BUDGET))


def errors(folder, ranks):
    """For each task and trainer, how far its step is from that of one large batch, as a share of that step."""

    def stepped(task, step, *arguments):
        stream, model = stream_and_model(folder / f"{task}.jsonl", task)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        step(stream, model, ranks, *arguments)
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before

    found = {}
    for task, steps in ("classify", [with_trainer, with_lightning]), ("chat", [with_trainer, with_trl, with_lightning]):
        expected = stepped(task, as_one_batch)
        for step in steps:
            found[f"{task} {step.__name__}"] = float((stepped(task, step, folder) - expected).norm() / expected.norm())
    return found


if __name__ == "__main__":
    result = errors(Path(sys.argv[1]), 2)
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
