"""Runs the example of causal pretraining. Each rank writes the sequences that reach its model as JSON."""

import json
import os
import runpy
import sys
from pathlib import Path

from launch import EXAMPLES
from lazydata.integrations.trainer import Trainer

record, seen, step = sys.argv.pop(1), [], Trainer.training_step


def recording(self, model, inputs, *arguments):
    seen.extend(inputs["input_ids"].tolist())
    return step(self, model, inputs, *arguments)


Trainer.training_step = recording
runpy.run_path(str(EXAMPLES / "pretrain_causal.py"), run_name="__main__")
Path(f"{record}-{os.environ['RANK']}.json").write_text(json.dumps(seen))
