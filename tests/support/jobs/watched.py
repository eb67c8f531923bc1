"""Runs a script, logs a digest of each batch that ALBERT gets, and dies by SIGKILL at batch KILL_AT."""

import hashlib
import os
import runpy
import signal
import sys
from functools import wraps
from itertools import count

from transformers import AlbertForPreTraining

forward, calls = AlbertForPreTraining.forward, count()


@wraps(forward)
def logged(self, **batch):
    if next(calls) == int(os.environ.get("KILL_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    tensors = [batch[name].numpy().tobytes() for name in ["input_ids", "labels", "sentence_order_label"]]
    with open(f"{os.environ['LOG']}.{os.environ.get('RANK', 0)}", "a") as log:
        print(hashlib.sha256(b"".join(tensors)).hexdigest(), file=log)
    return forward(self, **batch)


AlbertForPreTraining.forward = logged
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
