"""Evaluates with Lightning on two ranks, with an FSDP2 model and a whole one. Each rank writes what it saw as JSON."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torchmetrics import MeanMetric

import lazydata as ld
from lazydata.integrations.lightning import DataModule

PATIENCE = timedelta(seconds=20)


class Model(lightning.LightningModule):
    def __init__(self, is_sharded):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 2))
        self.is_sharded, self.seen, self.mean = is_sharded, [], MeanMetric()

    def configure_model(self):
        if self.is_sharded:
            self.is_sharded = False  # Lightning calls this hook for each stage.
            for module in *self.layers, self.layers:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        return self.layers(batch["id"].float()[:, None]).mean()

    def predict_step(self, batch, index):
        self.layers(batch["id"].float()[:, None])
        return batch["id"].tolist()

    def validation_step(self, batch, index):
        self.seen.append(self.predict_step(batch, index))
        self.mean.update(batch["id"])
        self.log("mean", self.mean)

    def test_step(self, batch, index, dataloader_idx):
        self.seen.append([dataloader_idx, self.predict_step(batch, index)])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def trainer_with(strategy):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    limits = {"max_epochs": 1, "num_sanity_val_steps": 0, "enable_checkpointing": False, "inference_mode": False}
    return lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet, **limits)


rows = ld.source(sys.argv[1])
data = DataModule(rows, 3, val=rows, test={"all": rows, "few": rows.take(3)}, predict=rows)
model, trainer = Model(is_sharded=True), trainer_with(ModelParallelStrategy(2, 1, timeout=PATIENCE))
trainer.fit(model, datamodule=data)
found = {"val": model.seen, "mean": float(trainer.callback_metrics["mean"])}
model.seen = []
trainer.test(model, datamodule=data, verbose=False)
found |= {"test": model.seen, "predict": trainer.predict(model, datamodule=data)}
found["whole"] = trainer_with(DDPStrategy(timeout=PATIENCE)).predict(Model(is_sharded=False), datamodule=data)
Path(sys.argv[2], f"{trainer.global_rank}.json").write_text(json.dumps(found))
