import json

import pytest
import torch

import lazydata as ld
from corpus import write_questions
from launch import EXAMPLES, run
from lazydata.scoring.squad_metrics import squad_scores
from toy import toy_tokenizer

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"


def scored(path, **options):
    """A scorer fed by an oracle, which points at the gold span where a window holds it and else at the class token."""
    scorer = ld.QAScorer(max_context=False)
    task = ld.QA(toy_tokenizer(), max_length=48, overlap=16, max_question=8, evaluation=True)
    for batch in ld.source(path).build(task).batches(3, epochs=1, **options):
        starts, ends = torch.zeros((2, *batch["input_ids"].shape))
        for row, answers in enumerate(batch["answers"]):
            starts[row, 0] = ends[row, 0] = 5
            for text, at in zip(answers["text"], answers["answer_start"], strict=True):
                first, last = batch["offset_starts"][row] == at, batch["offset_ends"][row] == at + len(text)
                if first.any() and last.any():
                    starts[row], ends[row] = 9.0 * first, 9.0 * last
        scorer.add(batch, starts, ends)
    return scorer


def test_an_oracle_scores_100_and_the_threshold_decides_on_no_answer(tmp_path):
    scorer = scored(write_questions(tmp_path / "dev.json"))
    scores = scorer.scores()
    assert (scores["exact_match"], scores["f1"], scores["total"], scores["no_answer_total"]) == (100, 100, 24, 8)
    assert all(scorer.predictions(null_threshold=50).values())
    assert list(scorer.predictions().values()).count("") == 8
    assert scorer.scores(null_threshold=-50)["has_answer_f1"] == 0
    best = scorer.n_best()["q1"]
    assert best[0]["text"] == scorer.predictions()["q1"]
    assert best[0]["score"] == 18 > best[1]["score"]
    assert sum(answer["probability"] for answer in best) == pytest.approx(1)


@pytest.mark.slow
def test_windows_spread_over_ranks_score_as_on_one(tmp_path):
    path = write_questions(tmp_path / "dev.json")
    run("score_qa.py", path, ranks=2)
    alone = scored(path)
    results = [json.loads((tmp_path / f"dev.json.{rank}").read_text()) for rank in range(2)]
    assert sum(own for own, *_ in results) > 24  # Some questions have windows on both ranks.
    assert [gathered for _, *gathered in results] == [[alone.scores(), alone.n_best()]] * 2


def test_spans_must_be_ordered_short_in_context_and_start_at_max_context():
    batch = {"id": ["q"], "context": ["a b c d"], "class_index": [0], "max_context": [[0, 0, 1, 1, 1]]}
    batch |= {"offset_starts": [[-1, 0, 2, 4, 6]], "offset_ends": [[-1, 1, 3, 5, 7]]}

    def best(**options):
        scorer = ld.QAScorer(**options)
        scorer.add(batch, [[9.0, 5, 4, 0, 0]], [[9.0, 6, 0, 2, 3]])
        with pytest.raises(ld.LazyDataError, match="no 'answers' to score against"):
            scorer.scores()
        return scorer.predictions()["q"]

    assert (best(), best(max_answer=2), best(max_context=False), best(n_best=1)) == ("b c d", "b c", "a", "")


def test_metrics_follow_the_official_rules():
    golds = {"1": ["The Eiffel Tower!", "tower"], "2": ["red red fox"], "3": ["the"], "4": ["unanswered"]}
    predictions = {"1": "an  eiffel tower", "2": "red dog", "3": "a"}
    assert squad_scores(predictions, golds, v2=False) == pytest.approx({"exact_match": 50, "f1": 35, "total": 4})
    assert squad_scores(predictions, golds, v2=True)["f1"] == pytest.approx(60)


def test_always_abstaining_scores_the_share_of_unanswerable_questions(data):
    path = data / "squad" / "dev-v2.0-half.json"
    articles = json.loads(path.read_text(encoding="utf-8"))["data"]
    questions = [qa for article in articles for paragraph in article["paragraphs"] for qa in paragraph["qas"]]
    golds = {qa["id"]: [answer["text"] for answer in qa["answers"]] for qa in questions}
    scores = squad_scores(dict.fromkeys(golds, ""), golds, v2=True)
    assert scores["f1"] == pytest.approx(100 * sum(qa["is_impossible"] for qa in questions) / 6078)
    assert (scores["has_answer_f1"], scores["no_answer_f1"]) == (0, 100)


def test_a_training_batch_is_refused():
    with pytest.raises(ld.LazyDataError, match="evaluation=True"):
        ld.QAScorer().add({"input_ids": torch.zeros(1, 4)}, torch.zeros(1, 4), torch.zeros(1, 4))


@pytest.mark.slow
def test_distilbert_scores_a_slice_of_the_dev_set(data, pretrained, tmp_path):
    pretrained(DISTILBERT)
    squad = json.loads((data / "squad" / "dev-v1.1.json").read_text(encoding="utf-8"))
    squad["data"] = [article | {"paragraphs": article["paragraphs"][3:4]} for article in squad["data"][1::3]]
    (tmp_path / "dev.json").write_text(json.dumps(squad))
    scores = json.loads(run(EXAMPLES / "squad.py", DISTILBERT, tmp_path / "dev.json").stdout.splitlines()[-1])
    assert scores["total"] > 60
    assert scores["f1"] > scores["exact_match"] > 70


@pytest.mark.slow
def test_the_example_fine_tunes(tmp_path):
    from transformers import BertConfig, BertForQuestionAnswering

    tokenizer = toy_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    for part in tokenizer, BertForQuestionAnswering(BertConfig(vocab_size=len(tokenizer), **sizes)):
        part.save_pretrained(tmp_path / "model")
    path = write_questions(tmp_path / "dev.json", 6, unanswerable=False)
    options = ["--train", path, "--steps=80", "--batch-size=6", "--learning-rate=1e-2"]
    assert json.loads(run(EXAMPLES / "squad.py", tmp_path / "model", path, *options).stdout.splitlines()[-1])["f1"] > 80
