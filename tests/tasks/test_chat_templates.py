"""Every original template that the installed TRL holds, against transformers and against TRL's tagged versions."""

import re
from itertools import groupby
from pathlib import Path

import pytest
import trl

import lazydata as ld
from corpus import write_jsonl
from toy import chat, chat_tokenizer

pytestmark = pytest.mark.slow

FOLDER = Path(trl.__file__).with_name("chat_templates")
ORIGINALS = sorted(path for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
# What a turn has besides its text, on which TRL's own versions disagree with each other.
SCAFFOLD = r"\s+|</?think>|<\|channel>thought"
# A few tag the header of a turn too, though their own prompt supplies it.
TAGGED_HEADER = r"^(<assistant>|<\|(im_)?start\|>assistant)"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}, "required": ["a"]}
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "double", "arguments": {"a": 731}}}


def thinking(text, thought):
    return {"role": "assistant", "content": text, "reasoning_content": thought}


# The assistant's texts have a 7, and those of all others a 9.
ROWS = {
    "plain": {"messages": chat("Ask9 Same7", "Same7", "Again9", " Last7 \n")},
    "system": {"messages": [{"role": "system", "content": "Rule9"}, *chat("Ask9", "First7", "Again9", "Last7")]},
    "reasoning": {"messages": [*chat("Ask9"), thinking("First7", "Hm7"), *chat("Again9"), thinking("Last7", "So7")]},
    "inline": {
        "messages": chat("Ask9", "<think>\nHm7\n</think>\n\nFirst7", "Again9", "<think>\nSo7\n</think>\n\nLast7")
    },
    "tools": {
        "messages": [
            *chat("Ask9"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "double", "tool_call_id": "abcdefghi", "content": "Result9"},
            {"role": "assistant", "content": "Last7"},
        ],
        "tools": [{"type": "function", "function": {"name": "double", "description": "Tool9", "parameters": SCHEMA}}],
    },
}


@pytest.fixture(scope="module")
def tokenizer():
    """With the tags of all templates as tokens."""
    own = chat_tokenizer()
    own.add_tokens(sorted({tag for path in ORIGINALS for tag in re.findall(r"<[|｜\w/][|｜\w▁]*>", path.read_text())}))
    return own


def runs(tokenizer, ids, mask):
    groups = groupby(zip(ids, mask, strict=True), lambda token: bool(token[1]))
    return [tokenizer.decode([id for id, _ in tokens]) for is_trained, tokens in groups if is_trained]


@pytest.mark.filterwarnings("ignore:the chat template (ends an answer|leaves out the reasoning)")
@pytest.mark.parametrize(
    ("name", "least"), [("plain", 100), ("system", 85), ("reasoning", 100), ("inline", 100), ("tools", 65)]
)
def test_no_mask_is_wrong(tmp_path, tokenizer, name, least):
    row, right, compared = ROWS[name], 0, 0
    rows = ld.source(write_jsonl(tmp_path / "row.jsonl", [row]))
    for path in ORIGINALS:

        def apply(path, **options):
            return tokenizer.apply_chat_template(row["messages"], row.get("tools"), None, path.read_text(), **options)

        try:
            [item] = rows.build(ld.Chat(tokenizer, max_length=8192, template=path.read_text()))
        except ld.LazyDataError as error:
            assert re.search("template (refuses|leaves out)", str(error)), path.name
            continue
        ids = item["input_ids"]
        expected = apply(path)["input_ids"]
        # GLM's templates end a conversation with no token, so it gets the one with which the user's turn would begin.
        assert ids == expected or (path.name.startswith("glm") and ids[:-1] == expected), path.name
        ours = runs(tokenizer, ids, [label != -100 for label in item["labels"]])
        others = "".join(runs(tokenizer, ids, [label == -100 for label in item["labels"]]))
        assert len(ours) == 2 and not re.search(r"[a-z]9|assistant\n", "".join(ours)), path.name
        assert not re.search(r"[a-z]7|731", others.replace("Ask9 Same7", "")), path.name
        assert all(re.search(rf"({TAG})\s*$", run) for run in ours), path.name
        right += 1

        twin = path if "endgeneration" in path.read_text() else path.with_stem(f"{path.stem}_training")
        if name in ("plain", "system") and twin.exists() and apply(twin)["input_ids"] == ids:
            theirs = runs(tokenizer, ids, apply(twin, return_assistant_tokens_mask=True)["assistant_masks"])
            theirs = [re.sub(TAGGED_HEADER, "", run) for run in theirs]
            assert re.sub(SCAFFOLD, "", "".join(ours)) == re.sub(SCAFFOLD, "", "".join(theirs)), path.name
            compared += 1
    assert right >= least and (compared >= 60 or name not in ("plain", "system"))
