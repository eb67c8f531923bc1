"""Checks lazydata against the live Hub, in about a minute and 150 MB. No test runs it there, as it needs a network."""

import argparse
import json
import sys
from itertools import islice

import datasets

import lazydata as ld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repo", nargs="?", default="wikimedia/wikipedia")
parser.add_argument("config", nargs="?")
parser.add_argument("--column", default="text")
options = parser.parse_args()
config = options.config or ("20231101.bn" if options.repo == parser.get_default("repo") else None)
rows = ld.source(options.repo, config, columns=[options.column])

with rows.batches(100, lanes=1) as loader:
    first = next(iter(loader))[options.column]
theirs = datasets.load_dataset(options.repo, config, split="train", streaming=True)
checks = {"The first rows are those of datasets": first == [row[options.column] for row in islice(theirs, 100)]}

with rows.shuffle(1000).batches(32) as loader, rows.shuffle(1000).batches(32) as resumed:
    batches = iter(loader)
    list(islice(batches, 200))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    checks["A resumed run goes on with the same batches"] = list(islice(resumed, 8)) == list(islice(batches, 8))
    stats = loader.stats()
checks["Signed URLs served every range without a retry"] = not stats["fetch"].get("retries")

for check, passed in checks.items():
    print("ok    " if passed else "FAILED", check)
print(f"First batch after {stats['first_batch_seconds']:.1f} s; {stats['fetch']}")
sys.exit(not all(checks.values()))
