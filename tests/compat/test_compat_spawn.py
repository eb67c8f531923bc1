"""The drop-in datasets in a spawned DataLoader worker, which is the only kind on Windows and the default on macOS."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader

from lazydata.compat.ernie_health import DataCollatorForErnieHealth, MedicalCorpus
from lazydata.compat.sahajbert import WrappedIterableDataset
from test_compat_ernie_health import write_store
from toy import toy_tokenizer

SPAWNED = {"num_workers": 1, "multiprocessing_context": "spawn"}


@pytest.mark.slow
def test_a_medical_corpus_and_its_collator(tmp_path):
    tokenizer = toy_tokenizer()
    write_store(tmp_path, "a", [[9, 10], [11, 12]])
    corpus, collator = MedicalCorpus(tmp_path, tokenizer), DataCollatorForErnieHealth(tokenizer, 0.15, 6)
    [(_, original, _)] = DataLoader(corpus, 2, collate_fn=collator, **SPAWNED)
    assert original.tolist() == collator([corpus[0], corpus[1]])[1].tolist()


@pytest.mark.slow
def test_a_wrapped_iterable():
    assert list(islice(DataLoader(WrappedIterableDataset([1, 2]), None, **SPAWNED), 5)) == [1, 2, 1, 2, 1]
