"""Writes `written/` with the real writers: megatron-core 0.16.1, datatrove 0.10.1 and dolma 1.2.1.

The tests need none of them. To run this, install them and put `tests/support` on the path.
"""

import contextlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from toy import toy_documents, toy_tokenizer

TEXTS = toy_documents(6, seed=29)
EOS = 5


def documents(tokenizer):
    return [[*tokenizer.encode(text, add_special_tokens=False), EOS] for text in TEXTS]


def write_megatron(folder, tokenizer):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for name, dtype, sequence_length in ("whole", np.uint16, 10_000), ("sentences", np.int32, 40):
        builder = IndexedDatasetBuilder(str(folder / f"{name}_text_document.bin"), dtype)
        for ids in documents(tokenizer):
            for sequence in torch.tensor(ids).split(sequence_length):
                builder.add_item(sequence)
            builder.end_document()
        builder.finalize(str(folder / f"{name}_text_document.idx"))


def write_datatrove(folder, tokenizer):
    from datatrove.data import Document
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer

    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        tokenizer.backend_tokenizer.save("toy.json")
        common = {"tokenizer_name_or_path": "toy.json", "eos_token": "</s>"}
        for name, metadata in ("plain", {}), ("masked", {"no_loss_ranges": [(0, 12)]}):
            step = DocumentTokenizer(
                str(folder), save_filename=name, save_loss_metadata=True, shuffle_documents=False, **common
            )
            step.run(Document(text, str(number), metadata=metadata) for number, text in enumerate(TEXTS))
        step = MegatronDocumentTokenizer(str(folder), save_filename="datatrove", **common)
        step.run(Document(text, str(number)) for number, text in enumerate(TEXTS))


def write_dolma(folder, tokenizer):
    from dolma.tokenizer.data_types import TokenizerOutput
    from dolma.tokenizer.memmap_writer import MemmapWriter

    with MemmapWriter(str(folder / "part-0-00000"), np.dtype("uint32"), max_tokens=10_000) as writer:
        for number, ids in enumerate(documents(tokenizer)):
            writer.write(TokenizerOutput.from_tokens(id=f'"{number}", a', src="toy.jsonl", loc=number, tokens=ids))


if __name__ == "__main__":
    for write in write_megatron, write_datatrove, write_dolma:
        write(Path(sys.argv[1]).absolute(), toy_tokenizer("bpe"))
