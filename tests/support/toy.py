"""Small tokenizers and documents that are the same in every process: nothing here is trained or downloaded."""

import random
import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIALS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
    "eos_token": "</s>",
}
KINDS = ("wordpiece", "unigram", "bpe")

# A word is one to three syllables of one script, and each syllable is a token.
_LATIN = [consonant + vowel for consonant in "bdklmnrst" for vowel in "aeiou"]
_BENGALI = [consonant + vowel for consonant in "কগতনবমরলস" for vowel in "ািুে"]
_SYLLABLES = _LATIN + _BENGALI
_CHARACTERS = sorted(set(string.ascii_letters + string.digits + string.punctuation + "".join(_BENGALI) + "।中文字。"))


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys([*SPECIALS.values(), *tokens]))}


def _wordpiece():
    pieces = _CHARACTERS + _SYLLABLES
    backend = Tokenizer(models.WordPiece(_numbered(pieces + ["##" + piece for piece in pieces]), unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _unigram():
    pieces = _numbered(["▁", *_CHARACTERS, *_SYLLABLES, *("▁" + syllable for syllable in _SYLLABLES)])
    backend = Tokenizer(models.Unigram([(piece, -5 - index / 1024) for piece, index in pieces.items()], unk_id=1))
    backend.normalizer = normalizers.Replace("\n", " ")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    return backend


def _bpe():
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = []
    for text in [*_CHARACTERS, *_LATIN]:
        [(spelled, _)] = spell.pre_tokenize_str(text)
        merges += [(spelled[:end], spelled[end]) for end in range(1, len(spelled))]
    merges = list(dict.fromkeys(merges + [("Ġ", syllable) for syllable in _LATIN]))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    backend = Tokenizer(models.BPE(_numbered(tokens), merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def toy_tokenizer(kind="wordpiece"):
    """A transformers tokenizer of a few hundred tokens. Ids 0-5 are [PAD] [UNK] [CLS] [SEP] [MASK] </s>."""
    from transformers import PreTrainedTokenizerFast

    backend = {"wordpiece": _wordpiece, "unigram": _unigram, "bpe": _bpe}[kind]()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIALS)


def sentinel_tokenizer(count=100):
    """The Unigram tokenizer with T5's sentinels, which count down from its last id."""
    tokenizer = toy_tokenizer("unigram")
    tokenizer.add_tokens([f"<extra_id_{number}>" for number in reversed(range(count))], special_tokens=True)
    return tokenizer


def toy_documents(n, seed=0):
    """`n` texts of 2-24 nonsense sentences, in Bengali or Latin letters, with some paragraph breaks."""
    rng = random.Random(seed)

    def document():
        syllables, stop = rng.choice([(_BENGALI, "।"), (_LATIN, ".")])
        text = ""
        for _ in range(rng.randint(2, 24)):
            words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(rng.randint(3, 10))]
            text += " ".join(words).capitalize() + rng.choice([stop] * 7 + ["?"]) + rng.choice([" "] * 5 + ["\n\n"])
        return text.rstrip()

    return [document() for _ in range(n)]


CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|done|>{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content | trim }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def chat_tokenizer(template=CHAT_TEMPLATE):
    """It adds BOS by itself, and pads with its EOS, which ends a turn."""
    from transformers import PreTrainedTokenizerFast

    backend = _bpe()
    backend.add_special_tokens(["<|turn|>", "<|done|>"])
    backend.post_processor = processors.TemplateProcessing(single="[CLS] $A", special_tokens=[("[CLS]", 2)])
    specials = {"bos_token": "[CLS]", "eos_token": "<|done|>", "pad_token": "<|done|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **specials)


def chat(*texts):
    """Messages of a user and the assistant in turn."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def tiny_llama(tokenizer):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
