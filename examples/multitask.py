"""Train one ALBERT encoder on sentence order and on question answering, from one stream.

python examples/multitask.py "articles/*.parquet" train-v1.1.json albert/albert-base-v2
"""

import argparse
import json
from statistics import fmean

import torch
from rich.progress import track
from transformers import AlbertConfig, AlbertForPreTraining, AlbertForQuestionAnswering, AutoTokenizer

import lazydata as ld

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("documents", help="files or a Hub dataset with a text column")
parser.add_argument("questions", help="a SQuAD file or a Hub dataset")
parser.add_argument("tokenizer")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--max-length", type=int, default=256)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--learning-rate", type=float, default=1e-3)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
streams = {
    "sop": ld.source(args.documents).build(ld.SOP(tokenizer, max_length=args.max_length)),
    "qa": ld.source(args.questions).build(ld.QA(tokenizer, max_length=args.max_length, token_type_ids=True)),
}
stream = ld.mix(streams, weights={"sop": 0.6, "qa": 0.4}).shuffle(1000)

torch.manual_seed(0)
sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_attention_heads": 2}
config = AlbertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
models = torch.nn.ModuleDict({"sop": AlbertForPreTraining(config), "qa": AlbertForQuestionAnswering(config)})
models["qa"].albert = models["sop"].albert
optimizer = torch.optim.AdamW(models.parameters(), lr=args.learning_rate)

losses = {}
for batch in track(stream.batches(8, steps=args.steps), "Training"):
    task = batch.pop("task")
    loss = models[task](**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.setdefault(task, []).append(loss.item())
print(json.dumps({task: [fmean(own[:3]), fmean(own[-3:])] for task, own in losses.items()}))
