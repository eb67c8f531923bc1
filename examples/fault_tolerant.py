"""Train a tiny model with torchft, on each row once, while replicas die and rejoin. Needs `lazydata[torchft]`.

lazydata serve RECIPE --epochs 1
torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 1
python examples/fault_tolerant.py --name first
python examples/fault_tolerant.py --name second

The recipe has no task, and its rows have a column `text`. Kill a replica and start it again: it gets the weights from
the other. No checkpoint is saved, so one replica must live to the end. By default a replica listens on loopback.

Each process here is a whole replica group. In a group of several ranks, each rank runs this loop with a loader of its
own, and gives the Manager its rank and the group's size and store. The ranks also sum their gradients and `counts`
within the group. `should_commit` gives them all the same answer.
"""

import argparse
import os
import socket
import time
from http.server import ThreadingHTTPServer

import torch
import torchft
from torch.distributed import ReduceOp, TCPStore
from torchft.checkpointing import HTTPTransport, http_transport

import lazydata as ld

LEARNING_RATE = 0.125
FINISHED: dict = {}


class Model(torch.nn.Module):
    """Predicts each byte of a text from the byte before it."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = torch.nn.Embedding(256, 256)

    def forward(self, batch: dict) -> torch.Tensor:
        """Return the sum of the rows' losses, so that a row weighs the same however many replicas share its step."""
        rows = [torch.tensor([0, *text.encode(), 0]) for text in batch["text"]]
        return sum(torch.nn.functional.cross_entropy(self.logits(row[:-1]), row[1:]) for row in rows)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--name", required=True, help="must differ among replicas")
    parser.add_argument("--server", default="grpc://127.0.0.1:8815", help="the address of `lazydata serve`")
    parser.add_argument("--lighthouse", default="http://127.0.0.1:29510", help="the address of `torchft_lighthouse`")
    parser.add_argument("--host", default="127.0.0.1", help="this machine's IPv4 address on a network that you trust")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--out", help="file in which to save the weights at the end")
    return parser.parse_args()


def listen_only_on(host: str) -> TCPStore:
    """Keep torchft's servers to one address, and return a store that listens there too.

    torchft 0.2 has no option for that. It listens on every interface, and gives the weights to anyone who asks.
    """
    manager_server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **options: manager_server(**options | {"bind": f"{host}:0"})
    http_transport._IPv6HTTPServer = lambda _, handler: ThreadingHTTPServer((host, 0), handler)
    HTTPTransport.address = lambda self: f"http://{host}:{self._server.server_port}/checkpoint/"
    if host == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def train(model: Model, optimizer: torch.optim.Optimizer, manager: torchft.Manager, loader) -> None:
    for weights in model.parameters():
        weights.grad = torch.zeros_like(weights)
    batches = iter(loader)
    while True:
        # A replica for which no lane is free gets None, and joins the step with zeros, as the others wait for it.
        batch = next(batches, FINISHED)

        manager.start_quorum()
        optimizer.zero_grad(set_to_none=False)
        if batch:
            model(batch).backward()
        manager.wait_quorum()
        step = manager.current_step() + 1
        contributes = bool(batch) and manager.is_participating() and loader.announce(step)
        if not contributes:
            optimizer.zero_grad(set_to_none=False)

        counts = torch.tensor([len(batch["text"]) if contributes else 0, batch is not FINISHED])
        for tensor in [counts, *(weights.grad for weights in model.parameters())]:
            manager.allreduce(tensor, reduce_op=ReduceOp.SUM).wait()
        rows, unfinished_replicas = counts.tolist()
        is_committed = manager.should_commit()
        if is_committed and rows:
            optimizer.step()
            print(f"step {step}: {rows} rows, replicas: {manager.num_participants()}", flush=True)

        if is_committed and contributes:
            loader.acknowledge(step=step)
        else:
            loader.rewind(step=manager.current_step())  # This also settles what a dead replica had announced.

        if is_committed and not rows:
            if not unfinished_replicas:
                return  # All replicas leave at the same step, and so with the same weights.
            time.sleep(0.5)  # The lanes that are left are those of a dead replica, until its leases expire.


def main() -> None:
    args = arguments()
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    store = listen_only_on(args.host)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=1,
        replica_id=args.name,
        rank=0,
        world_size=1,
        store_addr=args.host,
        store_port=store.port,
        hostname=args.host,
        lighthouse_addr=args.lighthouse,
    )
    manager.register_state_dict_fn("model", model.load_state_dict, model.state_dict)
    manager.register_state_dict_fn("optimizer", optimizer.load_state_dict, optimizer.state_dict)

    try:
        with ld.connect(args.server, args.batch_size, acknowledge="manual", name=args.name, idle=True) as loader:
            train(model, optimizer, manager, loader)
    finally:
        manager.shutdown()
    if args.out:
        torch.save(model.state_dict(), args.out)


if __name__ == "__main__":
    main()
