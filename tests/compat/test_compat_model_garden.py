import json
import struct
from dataclasses import replace
from itertools import islice

import pyarrow as pa
import pytest
import torch

from lazydata import LazyDataError
from lazydata.compat.model_garden import QADataConfig, QuestionAnsweringDataLoader, write_records
from lazydata.sources.formats.tfrecord.writer import write_tfrecord

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "who", "a", "b", "c", "d", "e", "f", "g"]
CLS, SEP, WHO, A, B, C, D, E, F, G = 2, 3, *range(5, 13)


@pytest.fixture
def config(tmp_path):
    (tmp_path / "pieces").write_text("\n".join(PIECES) + "\n")
    paths = {"input_path": str(tmp_path / "records"), "vocab_file": str(tmp_path / "pieces")}
    return QADataConfig(**paths, seq_length=9, doc_stride=3, query_length=1, global_batch_size=4)


def squad_file(folder, questions=1, answers=({"text": "F g", "answer_start": 10},)):
    """Each question has the windows a-e and d-g."""
    qas = [{"id": str(n), "question": "Who who", "answers": answers} for n in range(questions)]
    path = folder / "squad.json"
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": "a b c d e F g", "qas": qas}]}]}))
    return path


def load(config, **options):
    return QuestionAnsweringDataLoader(config).load(**options)


def plain(pair):
    assert {tensor.dtype for side in pair for tensor in side.values()} == {torch.int32}
    return tuple({name: tensor.tolist() for name, tensor in side.items()} for side in pair)


def in_window_order(pairs):
    [pair] = pairs
    order = pair[0]["input_mask"].sum(1).argsort(descending=True)
    return plain([{name: tensor[order] for name, tensor in side.items()} for side in pair])


def test_training_records(config, tmp_path):
    stats = write_records(squad_file(tmp_path), config.input_path, config)
    assert "long_question_tokens" in str(stats)
    x, y = in_window_order(load(config, epochs=1, lanes=1))
    assert x == {
        "input_word_ids": [[CLS, WHO, SEP, A, B, C, D, E, SEP], [CLS, WHO, SEP, D, E, F, G, SEP, 0]],
        "input_mask": [[1] * 9, [1] * 8 + [0]],
        "input_type_ids": [[0, 0, 0, 1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1, 1, 0]],
    }
    assert y == {"start_positions": [0, 5], "end_positions": [0, 6]}


def test_xlnet_records(config, tmp_path):
    config = replace(config, xlnet_format=True)
    write_records(squad_file(tmp_path), config.input_path, config)
    x, y = in_window_order(load(config, epochs=1, lanes=1))
    assert x == {
        "input_word_ids": [[A, B, C, D, E, SEP, WHO, SEP, CLS], [D, E, F, G, SEP, WHO, SEP, CLS, 0]],
        "input_mask": [[1] * 9, [1] * 8 + [0]],
        "input_type_ids": [[0, 0, 0, 0, 0, 0, 1, 1, 2], [0, 0, 0, 0, 0, 1, 1, 2, 3]],
        "paragraph_mask": [[1, 1, 1, 1, 1, 0, 0, 0, 1], [1, 1, 1, 1, 0, 0, 0, 1, 0]],
        "class_index": [8, 7],
        "start_positions": [8, 2],
    }
    assert y == {"start_positions": [8, 2], "end_positions": [8, 3], "is_impossible": [1, 0]}


def test_evaluation_from_json_gives_every_window_once_across_ranks(config, tmp_path):
    paths = {"input_path": str(squad_file(tmp_path, 301)), "input_preprocessed_data_path": str(tmp_path / "made")}
    config = replace(config, **paths, is_training=False, global_batch_size=48)
    pairs = [plain(pair) for rank in (0, 1) for pair in load(config, rank=rank, world_size=2)]
    assert sorted(id for x, _ in pairs for id in x["unique_ids"]) == list(range(10**9, 10**9 + 602))
    assert max(len(x["unique_ids"]) for x, _ in pairs) == 24
    assert all(y == {} for _, y in pairs)
    assert [path.name for path in (tmp_path / "made").iterdir()] == ["eval.tf_record"]


def numbered_records(path, numbers):
    rows = [{name: [n] * 9 for name in ("input_ids", "input_mask", "segment_ids")} for n in numbers]
    labels = {"start_positions": [0], "end_positions": [0]}
    write_tfrecord(path, [pa.RecordBatch.from_pylist([row | labels for row in rows])])
    return str(path)


def test_training_is_shuffled_endless_and_resumes(config, tmp_path):
    paths = numbered_records(tmp_path / "a", range(40)), numbered_records(tmp_path / "b", range(40, 80))
    config = replace(config, input_path=", ".join(paths), shuffle_buffer_size=10)
    whole = [plain(pair) for pair in islice(load(config), 60)]
    numbers = [row[0] for x, _ in whole for row in x["input_word_ids"]]
    assert set(numbers) == set(range(80))
    assert plain(next(iter(load(replace(config, seed=1))))) != whole[0]
    first, second = load(config), load(config)
    list(islice(first, 25))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [plain(pair) for pair in islice(second, 35)] == whole[25:]


def test_unanswerable_questions_need_version_2(config, tmp_path):
    path = squad_file(tmp_path, answers=[])
    with pytest.raises(LazyDataError, match=r"qas\[0\].*version_2_with_negative"):
        write_records(path, config.input_path, config)
    assert not (tmp_path / "records").exists()
    write_records(path, config.input_path, replace(config, version_2_with_negative=True))
    assert in_window_order(load(config, epochs=1, lanes=1))[1] == {"start_positions": [0, 0], "end_positions": [0, 0]}


def test_case_is_kept_on_request(config, tmp_path):
    write_records(squad_file(tmp_path), config.input_path, replace(config, do_lower_case=False))
    assert in_window_order(load(config, epochs=1, lanes=1))[0]["input_word_ids"][1][:7] == [CLS, 1, SEP, D, E, 1, G]


def test_a_sentencepiece_model_gives_its_tokenizers_ids(config, tmp_path, pretrained):
    from huggingface_hub import try_to_load_from_cache

    pytest.importorskip("sentencepiece")
    tokenizer = pretrained("albert/albert-base-v2")
    if not isinstance(model := try_to_load_from_cache("albert/albert-base-v2", "spiece.model"), str):
        pytest.skip("ALBERT's SentencePiece model is not available")
    config = replace(config, vocab_file=model, tokenization="SentencePiece", seq_length=32, query_length=8)
    write_records(squad_file(tmp_path), config.input_path, config)
    expected = tokenizer("Who who", "a b c d e F g", padding="max_length", max_length=32)["input_ids"]
    assert in_window_order(load(config, epochs=1, lanes=1))[0]["input_word_ids"] == [expected]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_length": 384}, "records.*'input_ids' has 9 values, not 384; set seq_length"),
        ({"xlnet_format": True}, "class_index"),
        ({"is_training": False}, "unique_ids"),
        ({"global_batch_size": 5}, "does not divide among 2 ranks"),
        ({"input_path": ""}, "input_path is empty"),
        ({"file_type": "sstable"}, "file_type='sstable'"),
        ({"input_preprocessed_data_path": ".", "vocab_file": ""}, "vocab_file='' is not a file"),
        ({"input_preprocessed_data_path": ".", "tokenization": "BPE"}, "tokenization='BPE'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(config, change, message):
    numbered_records(config.input_path, range(8))
    with pytest.raises(LazyDataError, match=message):
        next(iter(load(replace(config, **change), rank=0, world_size=2)))


def test_a_value_beyond_int32_is_refused(config):
    numbered_records(config.input_path, [2**31])
    with pytest.raises(LazyDataError, match="does not fit in int32"):
        next(iter(load(config)))


def varint(data):
    size = next(index for index, byte in enumerate(data) if byte < 128) + 1
    return sum((byte & 127) << 7 * index for index, byte in enumerate(data[:size])), data[size:]


def fields(data):
    """The length-delimited fields of a protobuf message."""
    while data:
        size, data = varint(data[1:])
        yield data[:size]
        data = data[size:]


def decoded(data):
    """The integer features of each record, by a parser that shares nothing with lazydata's."""
    while data:
        [size] = struct.unpack_from("<Q", data)
        [features], data = fields(data[12 : 12 + size]), data[16 + size :]
        record = {}
        for name, feature in map(fields, fields(features)):
            [packed], values = fields(*fields(feature)), record.setdefault(name.decode(), [])
            while packed:
                value, packed = varint(packed)
                values.append(value)
        yield record


def test_records_that_tensorflow_wrote(data):
    path = data / "tfrecord" / "bert_squad_eval.tf_record"
    records = list(decoded(path.read_bytes()))
    [pair] = load(QADataConfig(input_path=str(path), is_training=False))
    assert len(records) == 4
    assert plain(pair) == (
        {
            "input_word_ids": [record["input_ids"] for record in records],
            "input_mask": [record["input_mask"] for record in records],
            "input_type_ids": [record["segment_ids"] for record in records],
            "unique_ids": [record["unique_ids"][0] for record in records],
        },
        {},
    )
