import pickle

import lazydata as ld
from corpus import write_rows
from toy import toy_tokenizer


def is_long(row):
    return len(row["text"]) > 10


def test_a_stream_reads_as_the_calls_that_made_it_and_opens_nothing(tmp_path):
    toy_tokenizer().save_pretrained(tmp_path)
    wiki, web = ld.source("nobody/nothing", "bn"), ld.source("https://ana:secret@127.0.0.1:1/a.jsonl?key=secret")
    train, _ = ld.mix({"wiki": wiki, "web": web}, weights={"wiki": 1, "web": 3}).filter(is_long).holdout(0.1, key="id")
    assert repr(train.build(ld.SOP(str(tmp_path), mask=0), keep=["id"]).shuffle(500)) == (
        "<Stream mix('web': 0.75 * source('https://127.0.0.1:1/a.jsonl'), 'wiki': 0.25 * source('nobody/nothing:bn'))"
        f".filter(is_long).holdout(0.1, key='id')[0].build(SOP({str(tmp_path)!r}, max_length=512, mask=0.0), "
        "keep=('id',)).shuffle(500)>"
    )


def test_a_large_mix_stays_short():
    shown = repr(ld.mix({f"s{number:03}": ld.source(f"a/b{number}") for number in range(300)}))
    assert len(shown) < 400 and shown.endswith("and 294 more)>")


def test_loaders_give_their_options_and_no_token(tmp_path):
    stream = ld.source(write_rows(tmp_path, [10])).build(ld.Causal(toy_tokenizer(), max_length=8))
    loader = stream.batches(4, seed=3, steps=5, rank=1, world_size=2)
    ending = ".build(Causal(<WordPiece tokenizer>, max_length=8))"
    ending += ".batches(4, seed=3, steps=5, lanes=2, rank=1, world_size=2)>"
    assert repr(loader).endswith(ending) and repr(pickle.loads(pickle.dumps(loader))) == repr(loader)
    remote = ld.connect("grpc://127.0.0.1:1", 8, token="a-long-secret-of-this-peer", name="ana")
    assert repr(remote) == "<Loader connect('grpc://127.0.0.1:1', 8, name='ana')>"
