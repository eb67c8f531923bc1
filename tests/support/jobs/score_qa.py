"""Scores an oracle over windows that are spread across ranks, and writes each rank's result."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from test_scoring_qa import scored

dist.init_process_group("gloo")
scorer = scored(sys.argv[1], lanes=1, tail="uneven")
own = len(scorer.predictions())
Path(f"{sys.argv[1]}.{dist.get_rank()}").write_text(json.dumps([own, scorer.gather().scores(), scorer.n_best()]))
dist.barrier()
dist.destroy_process_group()
