"""Also the script that the ranks of its distributed test run."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lazydata as ld
from launch import run
from lazydata.scoring.choices import RankScorer

KEEP = ("idx", "is_correct", "weight")

# Under `LOGITS` a token is the likelier the lower its id.
LOGITS = -torch.arange(10.0)
ROWS = [
    ([1, 1], [2], False, 3.0),
    ([0, 0], [1, 1, 1], False, 1.0),
    ([2, 1], [4], False, 1.0),
    ([0, 1], [2], True, 1.0),
    ([1, 0], [3], True, 3.0),
    ([2, 0], [4], True, 1.0),  # Ties with the other choice.
]


def scored(rows, **options):
    scorer = RankScorer(**options)
    for pair, target, is_correct, weight in rows:
        batch = {"input_ids": [[7]], "attention_mask": [[1]], "labels": [[*target, -100]]}
        batch |= {"idx": [pair], "is_correct": [is_correct], "weight": [weight]}
        scorer.add(batch, LOGITS.expand(1, len(target) + 1, -1))
    return scorer


def test_the_first_likeliest_choice_counts_by_its_weight():
    scorer = scored(ROWS + ROWS[:2])
    assert scorer.predictions() == {0: 1, 1: 1, 2: 0}
    assert scorer.scores() == {"accuracy": 40, "total": 3}
    assert scored(ROWS, weight=None).scores()["accuracy"] == pytest.approx(200 / 3)
    assert scored(ROWS, per_token=True).predictions() == {0: 0, 1: 1, 2: 0}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "nothing to score"),
        (ROWS[:1], r"only the choices \[1\]"),
        ([*ROWS, ([0, 1], [3], True, 1.0)], "one scorer for each task"),
        ([(3, [3], True, 1.0)], "example, choice"),
        ([([0, 0], [3], None, 1.0)], "true or false"),
        ([([0, 0], [30], True, 1.0)], "do not fit"),
    ],
)
def test_rows_that_would_give_a_wrong_score_are_refused(rows, message):
    with pytest.raises(ld.LazyDataError, match=message):
        scored(rows).scores()


def test_scores_of_a_stream_are_the_models_own_log_likelihoods(tmp_path):
    from lazydata.tasks.seq2seq import Seq2Seq
    from test_seq2seq import EOS, TOKENIZER, packed, random_pairs, rows_of, tiny_t5

    pairs, model, scorer = random_pairs(6), tiny_t5().eval(), RankScorer()
    marks = {"idx": [divmod(row, 3) for row in range(6)], "is_correct": [True] * 3 + [False] * 3, "weight": [1.0] * 6}
    rows = rows_of(tmp_path, **pairs, **marks)
    for batch in rows.build(Seq2Seq(TOKENIZER, padding="longest"), keep=KEEP).batches(4, epochs=1):
        scorer.add(batch, model(**scorer.inputs(batch)).logits)
    expected = [
        -model(input_ids=torch.tensor([[*a, EOS]]), labels=torch.tensor([[*b, EOS]])).loss.item() * (len(b) + 1)
        for a, b in zip(*pairs.values(), strict=True)
    ]
    assert scorer.log_likelihoods() == {0: pytest.approx(expected[:3], 1e-4), 1: pytest.approx(expected[3:], 1e-4)}
    assert scorer.gather().scores() == {"accuracy": 50, "total": 2}
    with pytest.raises(ld.LazyDataError, match="keep="):
        scorer.add(scorer.inputs(batch), None)
    with pytest.raises(ld.LazyDataError, match="pack=False"):
        scorer.add(take_one(packed(rows)), None)


def take_one(stream):
    [batch] = stream.batches(8, epochs=1)
    return batch


@pytest.mark.slow
def test_choices_spread_over_ranks_score_as_on_one(tmp_path):
    run(Path(__file__).absolute(), tmp_path, ranks=2)
    results = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(2)]
    assert results == [{"accuracy": 40, "total": 3}] * 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    own = scored(ROWS[:3] if dist.get_rank() else ROWS[2:])
    Path(sys.argv[1], str(dist.get_rank())).write_text(json.dumps(own.gather().scores()))
    dist.barrier()
    dist.destroy_process_group()
