"""Turning a reply that already exists, and its prompt, into the tokens that the model would have seen."""

from typing import NamedTuple

from tipguard.errors import TipGuardError
from tipguard.hf.loading import Prompt, Tokenizer, prompt_ids


class Exchange(NamedTuple):
    prompt: list[int]  # never empty
    reply: list[int]


def exchange(tokenizer: Tokenizer, prompt: Prompt | None, reply: str) -> Exchange:
    """With no prompt, the reply answers an empty message, or for a plain model begins a document."""
    if prompt or tokenizer.chat_template:
        before = prompt_ids(tokenizer, prompt or "")
    else:
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        before = prompt_ids(tokenizer, "\n") if start is None else [start]
    # Tables drop the space between a plain prompt and its continuation.
    if (
        isinstance(prompt, str)
        and not tokenizer.chat_template
        and prompt[-1:].strip()
        and reply[:1].isalnum()
    ):
        reply = " " + reply
    try:
        # A reply that spells out a special token is text like any other.
        after = tokenizer.encode(reply, add_special_tokens=False, split_special_tokens=True, verbose=False)
    except TypeError as error:
        raise TipGuardError("The reply is not valid Unicode text: it holds a lone surrogate.") from error
    return Exchange(before, after)
