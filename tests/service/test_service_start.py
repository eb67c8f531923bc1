"""A new peer collates in Python until its kernels are worth compiling, and gets the same batches either way."""

import json
import threading
from contextlib import ExitStack

import numba
import numpy as np
import pyarrow as pa
import pytest

import lazydata as ld
from corpus import take, write_jsonl, write_rows
from launch import run
from lazydata.base import deferring
from lazydata.base.buffers import list_array
from lazydata.tasks import corruption, layout
from lazydata.tasks.corruption import Corruption
from lazydata.tasks.masking import Masking
from servers import in_process
from toy import chat, chat_tokenizer, sentinel_tokenizer, toy_documents, toy_tokenizer

TASKS = {
    "sop": ("rows", toy_tokenizer, "max_length: 64"),
    "causal": ("rows", chat_tokenizer, "max_length: 64, isolate: true, eos: '<|done|>'"),
    "chat": ("chats.jsonl", chat_tokenizer, "max_length: 512"),
    "spans": ("rows", sentinel_tokenizer, "max_input: 64"),
}


@pytest.mark.slow
def test_a_new_peer_gets_the_local_batches_without_compiling_or_heavy_imports(tmp_path):
    write_rows(tmp_path / "rows", [40], documents=True)
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat(text[:30], text[30:90])} for text in toy_documents(40)])
    local, addresses = [], []
    with ExitStack() as servers:
        for name, (path, tokenizer, options) in TASKS.items():
            tokenizer().save_pretrained(tmp_path / name)
            recipe = tmp_path / f"{name}.yaml"
            recipe.write_text(f"sources: {{a: {{path: {path}}}}}\ntask: {{name: {name}, tokenizer: {name}, {options}}}")
            local.append(take(ld.load(recipe).batches(4, lanes=1), 5))
            addresses.append(servers.enter_context(in_process(recipe, lanes=1)))
        peer = json.loads(run("new_peer.py", *addresses, NUMBA_CACHE_DIR=tmp_path / "cache").stdout)
    assert peer["batches"] == local
    assert peer["compiled"] == 0
    assert not {"transformers", "datasets", "pandas"}.intersection(peer["modules"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_kernels_give_the_same_batches_as_python(monkeypatch, seed):
    for module in layout, corruption:
        monkeypatch.setattr(module, "deferred", deferring._as_python)
    rng = np.random.default_rng(seed)
    size, kind = [(1 << 16, np.uint16), (250_000, np.int32)][seed % 2]
    offsets = np.append(0, rng.integers(0, rng.choice([3, 900]), 5).cumsum())
    instances = pa.record_batch(
        {
            "input_ids": list_array(rng.integers(0, size, offsets[-1], kind), offsets),
            "token_flags": list_array(rng.integers(0, 256, offsets[-1], np.uint8), offsets),
            "documents:": list_array(rng.integers(1, 400, 15, np.int32), np.arange(6) * 3),
        }
    )
    rate, whole_word = float(rng.choice([0.001, 0.15, 1])), bool(rng.integers(2))
    masking = Masking(rate=rate, whole_word=whole_word, mask_id=4, vocabulary_size=size, special_ids=(0, 4, 40_000))
    spans = Corruption(density=0.3, mean_span=2, sentinels=tuple(range(size - 200, size)), end_id=1)
    keys = rng.integers(0, 2**64, 5, np.uint64)
    for compiled in (
        ld.Layout(masking=masking, token_type_ids=True, special_tokens_mask=True, views=2, pad_id=-1),
        ld.Layout(labels=True, isolate=True, attention_mask=False, multiple=8),
        ld.Layout(running_positions=True),
        ld.Layout(corruption=spans),
    ):
        with np.errstate(over="ignore"):
            np.testing.assert_equal(compiled.deferring().collate(instances, keys), compiled.collate(instances, keys))


def total(values):
    return values.sum()


def test_a_kernel_is_compiled_in_the_background_once_python_has_cost_enough(monkeypatch):
    kernel, values, may_compile = numba.njit(total), np.arange(4), threading.Event()
    compile_now = kernel.compile
    kernel.compile = lambda signature: may_compile.wait(60) and compile_now(signature)
    call = deferring.deferred(kernel)
    assert call(values) == 6 and call._compiler is None
    monkeypatch.setattr(deferring, "_PYTHON_SECONDS", -1)
    assert call(values) == 6 and not kernel.signatures
    may_compile.set()
    call._compiler.join()
    assert type(call(values)) is int and len(kernel.signatures) == 1  # Python would give one of NumPy's integers.


def test_a_large_call_waits_for_the_compiler():
    kernel = numba.njit(total)
    assert deferring.deferred(kernel)(np.ones(1 << 21, np.int64)) == 1 << 21 and kernel.signatures
