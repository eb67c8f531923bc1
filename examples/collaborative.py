"""Pretrain a tiny ALBERT with hivemind, among peers that come and go. Needs `pip install "lazydata[hivemind]"`.

python examples/collaborative.py TOKENIZER --server grpc://127.0.0.1:8815
python examples/collaborative.py TOKENIZER --server grpc://127.0.0.1:8815 --join ADDRESS_THAT_A_PEER_PRINTED

With no server, pass --recipe FILE and a --name of your own. By default a peer listens on loopback and looks for nobody.
"""

import argparse
import json
import signal
import socket
import threading
from contextlib import ExitStack, closing
from functools import partial

import hivemind
import torch
from hivemind.optim.grad_averager import GradientAverager
from transformers import AlbertConfig, AlbertForPreTraining, AutoTokenizer

import lazydata as ld


class Optimizer(hivemind.Optimizer):
    """Counts downloads of the state. They advance `local_epoch` as steps do, but throw this peer's gradients away."""

    downloads = 0

    def load_state_from_peers(self, **options) -> None:
        super().load_state_from_peers(**options)
        self.downloads += 1


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer", help="the recipe's tokenizer, for the size of the vocabulary")
    feed = parser.add_mutually_exclusive_group(required=True)
    feed.add_argument("--server", help="the address of `lazydata serve`, on a recipe whose task is sop")
    feed.add_argument("--recipe", help="read this recipe here, in an order that --name decides")
    parser.add_argument("--name", default=socket.gethostname(), help="must differ among peers")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1000, help="leave when the run has made this many steps")
    parser.add_argument("--out", help="folder in which to save the model on leaving")
    parser.add_argument("--start", metavar="FOLDER", help="begin a run again from a model that a peer saved")
    parser.add_argument("--receipts", metavar="FILE", help="with --server: add a line with each step's receipts")

    run = parser.add_argument_group("the same on every peer")
    run.add_argument("--run", default="albert", help="the name of the run")
    run.add_argument("--items-per-step", type=int, default=4096, help="over all peers together")
    run.add_argument("--width", type=int, default=128)
    run.add_argument("--layers", type=int, default=2)
    run.add_argument("--matchmaking-seconds", type=float, default=15, help="how long peers gather for a step")

    network = parser.add_argument_group("network")
    network.add_argument("--join", nargs="+", default=[], metavar="MULTIADDR", help="peers that are in the run")
    network.add_argument("--listen", nargs="+", default=["/ip4/127.0.0.1/tcp/0"], metavar="MULTIADDR")
    network.add_argument("--announce", nargs="+", metavar="MULTIADDR", help="where others can reach this peer")
    network.add_argument("--nat", action="store_true", help="ask the router to map the port, and use AutoNAT")
    network.add_argument("--relay", action="store_true", help="use and offer relays, for peers behind firewalls")
    args = parser.parse_args()
    if args.receipts and not args.server:
        parser.error("--receipts needs --server")
    return args


def start_dht(args: argparse.Namespace) -> hivemind.DHT:
    # Left to itself, hivemind turns on port mapping, AutoNAT and relays, even on loopback.
    return hivemind.DHT(
        args.join,
        host_maddrs=args.listen,
        announce_maddrs=args.announce,
        nat_port_map=args.nat,
        auto_nat=args.nat,
        use_relay=args.relay,
        use_auto_relay=args.relay,
        use_ipfs=False,
        start=True,
    )


def train(model: AlbertForPreTraining, optimizer: Optimizer, loader, args: argparse.Namespace) -> None:
    # A flag, since hivemind swallows a KeyboardInterrupt that arrives while it averages.
    leaving = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: leaving.set())

    batches, items, receipts = iter(loader), 0, []
    while optimizer.local_epoch < args.steps and not leaving.is_set() and (batch := next(batches, None)):
        step, downloads, size = optimizer.local_epoch, optimizer.downloads, len(batch["input_ids"])
        loss = model(**batch).loss
        loss.backward()
        optimizer.step(batch_size=size)  # Only accumulates, until the peers together have enough items.
        optimizer.zero_grad()
        items += size
        if args.receipts:
            receipts.append(loader.receipt())

        if optimizer.downloads > downloads:
            print(f"fell behind: discarded {items} items, going on from step {optimizer.local_epoch}", flush=True)
            items, receipts = 0, []
            if args.server:
                loader.rewind()  # Otherwise the next acknowledgement would cover the discarded batches.
        elif optimizer.local_epoch > step:
            if args.receipts:
                with open(args.receipts, "a") as file:
                    print(json.dumps({"step": optimizer.local_epoch, "receipts": receipts}), file=file)
            if args.server:
                loader.acknowledge(step=optimizer.local_epoch)
            checksum = sum(weights.detach().double().sum().item() for weights in model.parameters())
            print(f"step {optimizer.local_epoch}: {items} items, loss {loss:.3f}, checksum {checksum:.4f}", flush=True)
            if items == size:
                # A step after one batch suggests that this peer trails the others by a step, with different weights.
                # hivemind checks for that once per step, so let their new reports arrive first.
                leaving.wait(args.matchmaking_seconds)
            items, receipts = 0, []


def main() -> None:
    args = arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = AlbertConfig(
        vocab_size=len(AutoTokenizer.from_pretrained(args.tokenizer)),
        embedding_size=min(128, args.width),
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_attention_heads=max(1, args.width // 64),
        num_hidden_layers=args.layers,
    )
    model = AlbertForPreTraining.from_pretrained(args.start) if args.start else AlbertForPreTraining(config)
    model.to(device).train()
    # hivemind forks below. That is safe, because a loader starts no thread before its first batch.
    if args.server:
        loader = ld.connect(args.server, args.batch_size, acknowledge="manual", name=args.name, device=device)
    else:
        loader = ld.load(args.recipe).batches(args.batch_size, peer=args.name, device=device)

    # Two peers that ask each other at once wait this long. Their round is lost unless that ends well before it does.
    averaging = {"request_timeout": min(3, args.matchmaking_seconds / 3)}

    with ExitStack() as cleanup:
        dht = start_dht(args)
        cleanup.callback(dht.shutdown)
        optimizer = Optimizer(
            dht=dht,
            run_id=args.run,
            params=model.parameters(),
            optimizer=partial(torch.optim.AdamW, lr=5e-4),
            target_batch_size=args.items_per_step,
            matchmaking_time=args.matchmaking_seconds,
            averaging_timeout=4 * args.matchmaking_seconds,
            averager_opts=averaging,
            grad_averager_factory=partial(GradientAverager, **averaging),
            delay_state_averaging=False,  # So that peers leave each step with the same weights.
            verbose=True,
        )
        cleanup.callback(optimizer.shutdown)
        if args.join:
            optimizer.load_state_from_peers()
        elif args.start:
            optimizer.state_averager.local_epoch = model.config.step
            optimizer.tracker.report_local_progress(model.config.step, 0)
        print(f"at step {optimizer.local_epoch}; others can pass --join", *dht.get_visible_maddrs(), flush=True)
        with closing(loader):
            train(model, optimizer, loader, args)
    if args.out:
        model.config.step = optimizer.local_epoch
        model.save_pretrained(args.out)


if __name__ == "__main__":
    # hivemind needs this, and Python 3.14 has another default.
    torch.multiprocessing.set_start_method("fork", force=True)
    main()
