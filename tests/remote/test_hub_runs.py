"""Whole runs against the stand-in Hub, through the real Hub client."""

import json
import signal
import subprocess
import sys
import threading

import pytest

from corpus import write_rows
from launch import EXAMPLES
from standin_hub import Fault, StandinHub

pytestmark = pytest.mark.slow

FIRST_EXAMPLE = """
import json, sys
import torch
from transformers import AlbertConfig, AlbertForPreTraining, AutoTokenizer
import lazydata as ld

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
wiki = ld.source("wikimedia/wikipedia", "20231101.bn")
web = ld.source("HuggingFaceFW/fineweb-2", "ben_Beng", split="train")
stream = (
    ld.mix({"wiki": wiki, "web": web}, weights={"wiki": 0.23, "web": 0.77})
    .build(ld.SOP(tokenizer, max_length=512))
    .shuffle(10_000)
)
loader = stream.batches(2, seed=0)

torch.manual_seed(0)
sizes = {"embedding_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
model = AlbertForPreTraining(AlbertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-2), []
for _, batch in zip(range(14), loader):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
state, expected = loader.state_dict(), next(iter(loader))
loader.load_state_dict(json.loads(json.dumps(state)))
assert torch.equal(next(iter(loader))["labels"], expected["labels"])
print(json.dumps({"losses": losses, "stats": loader.stats()}))
"""


def test_the_first_example_trains_albert(data):
    with StandinHub() as hub:
        hub.add_repo("wikimedia/wikipedia", {"20231101.bn": data / "bn" / "wikipedia"})
        hub.add_repo("HuggingFaceFW/fineweb-2", {"ben_Beng": data / "bn" / "prose"})
        found = json.loads(hub.run(FIRST_EXAMPLE, data / "tokenizers" / "sahajbert"))
    assert max(found["losses"][-3:]) < found["losses"][0] - 1
    assert found["stats"]["tokenizer"].startswith("fast")
    assert all(source["instances"] for source in found["stats"]["sources"].values())


def test_workers_make_no_api_calls_and_wait_out_a_rate_limit(tmp_path):
    script = """
        import sys, urllib.request, os
        from torch.utils.data import DataLoader
        import lazydata as ld
        from corpus import take

        loader = ld.source("some/rows").shuffle(20).batches(5, steps=32)
        urllib.request.urlopen(sys.argv[1]).read()
        workers = DataLoader(loader, None, num_workers=8, multiprocessing_context="fork")
        assert take(workers) == take(ld.source(sys.argv[2]).shuffle(20).batches(5), 32)
    """
    folder = write_rows(tmp_path / "rows", [100, 100])
    with StandinHub() as hub:
        hub.add_repo("some/rows", folder)
        limits = [Fault(status=429, headers={"RateLimit": '"resolvers";r=0;t=1'})] * 3
        hub.hook = lambda request: limits.pop() if limits and request.path.endswith(".parquet") else None
        hub.run(script, hub.add_file(__file__), folder)
        kinds = [request.kind for request in hub.log]
    assert not limits
    assert "api" in kinds[: kinds.index("file")]
    assert "api" not in kinds[kinds.index("file") :]


def test_ctrl_c_ends_a_stalled_download(tmp_path):
    write_rows(tmp_path, [100])
    stalled = threading.Event()
    code = """
import signal, sys, lazydata as ld
signal.signal(signal.SIGINT, signal.default_int_handler)
loader = ld.source(sys.argv[1]).batches(4)
loader.state_dict()
print(flush=True)
input()
next(iter(loader))
"""
    with StandinHub() as hub:
        command = [sys.executable, "-c", code, hub.add_file(tmp_path / "part-000.parquet")]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(command, env=hub.environment(), text=True, **pipes) as process:
            process.stdout.readline()
            hub.hook = lambda request: stalled.set() or Fault(delay=600)
            print(file=process.stdin, flush=True)
            assert stalled.wait(60)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=20)
    assert process.returncode == -signal.SIGINT
    assert errors.rstrip().endswith("KeyboardInterrupt")


def test_the_check_for_the_live_hub_passes_on_the_stand_in(tmp_path):
    with StandinHub() as hub:
        hub.add_repo("wikimedia/wikipedia", {"20231101.bn": write_rows(tmp_path, [200, 200], group=50)})
        printed = hub.run(f"import runpy; runpy.run_path({str(EXAMPLES / 'check_hub.py')!r})")
    assert printed.count("ok ") == 3


def test_two_revisions_of_one_path_keep_their_own_bytes(tmp_path):
    script = """
        import sys, lazydata as ld
        path = "hf://datasets/owner/rows/a.jsonl"
        both = ld.mix({"new": ld.source(path), "old": ld.source(path, revision="refs/convert/parquet")})
        print(sorted(batch["label"].item() for batch in both.batches(1, epochs=1)))
    """
    for label in "12":
        (tmp_path / label).mkdir()
        (tmp_path / label / "a.jsonl").write_text(f'{{"label": {label}}}\n')
    with StandinHub() as hub:
        hub.add_repo("owner/rows", tmp_path / "1")
        hub.add_conversion("owner/rows", tmp_path / "2")
        assert json.loads(hub.run(script)) == [1, 2]
