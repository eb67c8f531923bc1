import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from lazydata.base.errors import LazyDataError
from lazydata.text.tokenizer import Tokenizer
from lazydata.text.vocabulary import WORD_START, Vocabulary
from toy import KINDS, toy_documents, toy_tokenizer

REAL = [
    "sahajbert",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
    "openai-community/gpt2",
]


def words(tokenizer, text):
    ids = np.array(tokenizer.encode(text, add_special_tokens=False), np.int32)
    starts = np.flatnonzero(Vocabulary(Tokenizer(tokenizer)).token_traits(ids) & WORD_START)
    return [word for part in np.split(ids, starts) if (word := tokenizer.decode(part).strip())]


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_what_whitespace_separates(kind):
    text = "".join(letter for letter in "\n".join(toy_documents(6)) if letter not in ".?।")
    assert words(toy_tokenizer(kind), text) == text.split()


@pytest.mark.parametrize("kind", KINDS)
def test_each_chinese_character_is_a_word(kind):
    assert words(toy_tokenizer(kind), "中文字。中") == list("中文字。中")


@pytest.mark.parametrize("name", REAL[:4])
def test_bengali_words_stay_whole(pretrained, name):
    text = "অপরাজিতারা প্রতিষ্ঠানগুলোতেই ১৯৭১ সালে\nগবেষণাগারটিকে দেখলেন"
    assert words(pretrained(name), text) == text.split()


def test_chinese_characters_split_into_bytes_stay_whole(pretrained):
    assert words(pretrained("openai-community/gpt2"), "糖尿病患者") == list("糖尿病患者")


@pytest.mark.parametrize("name", REAL)
def test_templates_and_special_ids_are_the_tokenizers_own(pretrained, name):
    tokenizer = pretrained(name)
    vocabulary = Vocabulary(Tokenizer(tokenizer))
    assert (vocabulary.pad_id, vocabulary.mask_id) == (tokenizer.pad_token_id, tokenizer.mask_token_id)
    assert set(vocabulary.special_ids) >= set(tokenizer.all_special_ids)
    for template, texts in [(vocabulary.single, ["one two"]), (vocabulary.pair, ["one two", "three"])]:
        ids, types = list(template.ids[0]), list(template.types[0])
        for index, text in enumerate(texts):
            own = tokenizer.encode(text, add_special_tokens=False)
            ids += [*own, *template.ids[index + 1]]
            types += [template.text_types[index]] * len(own) + list(template.types[index + 1])
        expected = tokenizer(*texts, return_token_type_ids=True)
        assert (ids, types) == (expected["input_ids"], expected["token_type_ids"])


def test_a_bare_tokenizers_special_tokens_are_found_by_spelling():
    vocabulary = Vocabulary(Tokenizer(toy_tokenizer().backend_tokenizer))
    assert (vocabulary.pad_id, vocabulary.mask_id, vocabulary.eos_id) == (0, 4, 5)
    assert vocabulary.special_ids == (0, 1, 2, 3, 4, 5)


def test_every_token_of_a_word_level_tokenizer_is_a_word():
    backend = Backend(models.WordLevel({"[UNK]": 0, "one": 1, "two": 2}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    assert (Vocabulary(Tokenizer(backend)).traits & WORD_START).all()


def test_an_untrained_tokenizer_is_refused():
    with pytest.raises(LazyDataError, match="trained"):
        Vocabulary(Tokenizer(Backend(models.BPE())))
