"""Turning a reply that already exists, and its prompt, into the tokens that the model would have seen."""

from typing import Any, NamedTuple

from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError
from tipguard.hf.loading import Tokenizer, prompt_ids
from tipguard.hf.templates import answering


class Exchange(NamedTuple):
    prompt: list[int]  # never empty
    reply: list[int]


def _space_between(tokenizer: Tokenizer, prompt: Prompt | None, reply: str) -> str:
    """The space between a plain prompt and its continuation, which tables drop."""
    if tokenizer.chat_template or not isinstance(prompt, str):
        return ""
    return " " if prompt[-1:].strip() and reply[:1].isalnum() else ""


def _encode_reply(tokenizer: Tokenizer, reply: str, offsets: bool = False) -> Any:
    """A reply that spells out a special token is text like any other."""
    try:
        return tokenizer(
            reply,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=offsets,
            verbose=False,
        )
    except TypeError as error:
        raise TipGuardError("The reply is not valid Unicode text: it holds a lone surrogate.") from error


def exchange(tokenizer: Tokenizer, prompt: Prompt | None, reply: str) -> Exchange:
    """With no prompt, the reply answers an empty message, or for a plain model begins a document."""
    if prompt or tokenizer.chat_template:
        before = prompt_ids(tokenizer, prompt or "")
        before = answering(tokenizer, before) if reply and tokenizer.chat_template else before
    else:
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        before = prompt_ids(tokenizer, "\n") if start is None else [start]
    space = _space_between(tokenizer, prompt, reply)
    return Exchange(before, _encode_reply(tokenizer, space + reply)["input_ids"])


def token_starts(tokenizer: Tokenizer, prompt: Prompt | None, reply: str) -> list[int]:
    """Where in `reply` each of the tokens that `exchange` gives it begins. Needs a fast tokenizer."""
    space = _space_between(tokenizer, prompt, reply)
    offsets = _encode_reply(tokenizer, space + reply, offsets=True)["offset_mapping"]
    return [max(0, start - len(space)) for start, _ in offsets]
