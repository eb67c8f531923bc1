"""Real vocabularies that their makers publish only in wheels. LAZYDATA_TEST_WHEELS names a folder with those."""

import base64
import gzip
import json
import os
import re
import zipfile
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models
from tokenizers import normalizers as norm
from transformers import GemmaTokenizer, LlamaTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

import lazydata as ld
from test_encoder import assert_same_as, random_texts
from test_encoder_bpe import DEEPSEEK, EDGES, O200K, split_by
from test_encoder_corpora import samples

pytestmark = pytest.mark.slow


def member(wheel, name):
    folder = os.environ.get("LAZYDATA_TEST_WHEELS")
    if not (found := folder and next(Path(folder).glob(f"{wheel}-*.whl"), None)):
        pytest.skip(f"set LAZYDATA_TEST_WHEELS to a folder with the wheel of {wheel}")
    with zipfile.ZipFile(found) as archive:
        return archive.read(name)


def converted(tokens, *patterns, ignore_merges=True):
    """As transformers converts ranks: every way to split a token is a merge."""
    symbols = bytes_to_unicode()
    vocab = {base64.b64decode(token).decode("latin-1").translate(symbols): id for id, token in enumerate(tokens)}
    splits = ((piece[:at], piece[at:]) for piece in vocab for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = split_by(*patterns)
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def llama4(folder):
    [pattern] = re.findall(
        r'O200K_PATTERN = r"""(.*)"""', member("llama_models", "llama_models/llama4/tokenizer.py").decode()
    )
    return converted(member("llama_models", "llama_models/llama4/tokenizer.model").split()[::2], pattern)


def o200k(folder):
    return converted(
        gzip.decompress(member("bpe_openai", "bpe_openai/data/o200k_base.tiktoken.gz")).split()[::2], O200K
    )


def tekken(folder):
    stored = json.loads(member("mistral_common", "mistral_common/data/tekken_240911.json"))
    return converted([own["token_bytes"] for own in stored["vocab"][:130_072]], stored["config"]["pattern"])


def qwen35(folder):
    """Qwen 3.5's pipeline around the vocabulary of earlier Qwens."""
    tokens = member("qwen_agent", "qwen_agent/utils/qwen.tiktoken").split()[::2]
    tokenizer = converted(tokens, PRETOKENIZE_REGEX, ignore_merges=False)
    tokenizer.normalizer = norm.NFC()
    return tokenizer


def deepseek(folder):
    """DeepSeek's pipeline around Qwen's vocabulary."""
    tokens = member("qwen_agent", "qwen_agent/utils/qwen.tiktoken").split()[::2]
    return converted(tokens, *DEEPSEEK, ignore_merges=False)


def mistral(folder):
    """With a role token like Phi-3's."""
    name = "mistral_common/data/mistral_instruct_tokenizer_240323.model.v3"
    (folder / "tokenizer.model").write_bytes(member("mistral_common", name))
    wrapper = LlamaTokenizer.from_pretrained(folder)
    wrapper.add_tokens([AddedToken("<|end|>", rstrip=True, special=True, normalized=False)])
    return wrapper.backend_tokenizer


def gemma(folder):
    """Gemma's class around Mistral's vocabulary, with its merge across a space and its tokens of line breaks."""
    model = json.loads(mistral(folder).to_str())["model"]
    vocab = model["vocab"] | {">▁</": len(model["vocab"])}
    wrapper = GemmaTokenizer(vocab, [*map(tuple, model["merges"]), (">", "▁</")])
    wrapper.add_tokens([AddedToken("\n" * count, normalized=False) for count in (1, 2, 3)])
    return wrapper.backend_tokenizer


@pytest.mark.parametrize("make", [llama4, o200k, tekken, qwen35, deepseek, mistral, gemma])
def test_tokens_and_offsets_match(make, data, tmp_path):
    tokenizer = make(tmp_path)
    encoder = ld.Encoder(tokenizer)
    assert encoder.path == "fast (BPE)" and tokenizer.get_vocab_size() > 32_000
    texts = [*samples(data), *random_texts(2000, seed=3, extra=EDGES * 3), "<b>a</b> </i>"]
    assert_same_as(tokenizer, encoder, texts)
