"""Which token ends a document. The EOS of an instruct tokenizer often ends a chat turn instead."""

import re

from lazydata.text.tokenizer import Tokenizer

# A tokenizer that has several was pretrained with the first.
_ENDS_OF_TEXT = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<|eod|>",
    "<|eos|>",
    "<eos>",
    "<EOS>",
    "[EOS]",
    "<EOS_TOKEN>",
    "</s>",
)
_END_OF_TURN = re.compile(r"im_end|role_end|turn|\|(eo[mt](_id)?|end|user)\|", re.IGNORECASE)


def end_of_text(tokenizer: Tokenizer, eos_id: int) -> int | None:
    """Return the id that ends a document: `eos_id`, or if that ends a turn another that is known, or else None."""
    added = {token.content: token_id for token_id, token in tokenizer.added_tokens().items()}
    known = next((added[spelling] for spelling in _ENDS_OF_TEXT if spelling in added), None)
    spelling = tokenizer.decode([eos_id])
    if spelling in _ENDS_OF_TEXT:
        # A bare tokenizer names no EOS, so that was found by its spelling, which an ordinary token may have too.
        is_ordinary = tokenizer.settings is None and spelling not in added
        return known if is_ordinary and known is not None else eos_id
    return known if _END_OF_TURN.search(spelling) or _is_in_chat_template(tokenizer, spelling) else eos_id


def _is_in_chat_template(tokenizer: Tokenizer, eos: str) -> bool:
    if "eos_token" not in (tokenizer.settings or {}).get("special_tokens_map", {}):
        return False
    template = str(getattr(tokenizer.wrapper, "chat_template", None))
    return eos in template or "eos_token" in template
