"""Runs Lightning unbroken, and again from its checkpoints. Under torchrun, each rank writes what it saw as JSON."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import MeanMetric

import lazydata as ld
from lazydata.integrations.lightning import DataModule


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.steps, self.evaluated, self.mean = [], [], MeanMetric()

    def training_step(self, batch, index):
        loss = ((self.weight * batch["id"] - 1) ** 2).mean()
        self.steps.append([self.global_step, self.current_epoch, batch["id"].tolist(), loss.item()])
        return loss

    def validation_step(self, batch, index):
        self.evaluated += batch["id"].tolist()
        self.mean.update(batch["id"])
        self.log("mean", self.mean)

    def configure_optimizers(self):
        if self.trainer.max_steps > 0 or self.trainer.num_training_batches < 100:
            _ = self.trainer.estimated_stepping_batches  # This makes the loader early.
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.5)


def fit(folder, out, limits, options, resume=None):
    """Unless it resumes, it saves after each step and each epoch."""
    rows = folder if isinstance(folder, ld.Stream) else ld.source(folder).shuffle(10)
    model, ranks = Model(), int(os.environ.get("WORLD_SIZE", 1))
    savers = [
        ModelCheckpoint(out, "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(out, "{step}-end", save_top_k=-1, every_n_epochs=1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saving = {"enable_checkpointing": False} if resume else {"callbacks": savers}
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, **quiet, **saving, **limits)
    trainer.fit(model, datamodule=DataModule(rows, 3, val=rows, **options), ckpt_path=resume)
    return {"steps": model.steps, "evaluated": model.evaluated, "mean": float(trainer.callback_metrics.get("mean", -1))}


if __name__ == "__main__":
    folder, out = sys.argv[1:]
    found = {}
    for name, limits in {"epochs": {"max_epochs": 3}, "endless": {"max_steps": 9, "val_check_interval": 9}}.items():
        arguments = folder, f"{out}/{name}", limits, {"lanes": 2}
        found[name] = [fit(*arguments), *(fit(*arguments, f"{out}/{name}/step={step}.ckpt") for step in (2, 4))]
    Path(out, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
