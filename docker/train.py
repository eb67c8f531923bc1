"""Train a tiny ALBERT on sentence-order batches from `lazydata serve`. Trainers share the data, not the model."""

import argparse
from itertools import islice

import torch
from transformers import AlbertConfig, AlbertForPreTraining

import lazydata as ld


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="grpc://host:port; the token comes from LAZYDATA_TOKEN")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--vocabulary", type=int, default=30_522, help="the size of the recipe's tokenizer")
    options = parser.parse_args()

    torch.set_num_threads(1)  # The model is too small to gain from more.
    sizes = {"embedding_size": 32, "hidden_size": 64, "intermediate_size": 128}
    config = AlbertConfig(vocab_size=options.vocabulary, num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = AlbertForPreTraining(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    with ld.connect(options.address, options.batch_size, acknowledge="manual", wait=True) as loader:
        for step, batch in enumerate(islice(loader, options.steps), 1):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loader.acknowledge()
            if step in (1, options.steps) or step % 20 == 0:
                print(f"step {step} loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
