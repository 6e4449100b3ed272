"""What a chat template writes around a thought and an answer, found by having it render a made-up turn."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from jinja2 import TemplateError

from tipguard.hf.loading import Model, Tokenizer
from tipguard.model.pieces import shared_length

REASONING = ("reasoning_content", "thinking", "reasoning")  # its names in a response template
_THOUGHT, _ANSWER = "QxTxQ", "QxAxQ"
_USER = {"role": "user", "content": "Hello"}


class Seams(NamedTuple):
    """A generation prompt ends with `prompted`, in whose place an answer with no thought has `answering`."""

    prompted: list[int]
    answering: list[int]
    after_thought: str  # between a thought and its answer; empty if the template writes no thought


_known: WeakKeyDictionary[Tokenizer, tuple[object, Seams]] = WeakKeyDictionary()


def _find_seams(tokenizer: Any) -> Seams:
    def before_answer(**fields: str) -> str:
        turn = {"role": "assistant", "content": _ANSWER, **fields}
        return str(tokenizer.apply_chat_template([_USER, turn], tokenize=False)).rpartition(_ANSWER)[0]

    try:
        prompt = tokenizer.apply_chat_template([_USER], add_generation_prompt=True, tokenize=False)
        answer, closing = before_answer(), before_answer(reasoning_content=_THOUGHT).partition(_THOUGHT)[2]
    except TemplateError, TypeError:
        return Seams([], [], "")
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer)]
    shared = shared_length(*ids)
    if answer.strip() in ("", prompt.strip()) or _USER["content"] not in tokenizer.decode(ids[0][:shared]):
        return Seams([], [], closing)
    return Seams(ids[0][shared:], ids[1][shared:], closing)


def seams(tokenizer: Tokenizer) -> Seams:
    if tokenizer not in _known or _known[tokenizer][0] != tokenizer.chat_template:
        _known[tokenizer] = tokenizer.chat_template, _find_seams(tokenizer)
    return _known[tokenizer][1]


def answering(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    """A chat's generation prompt, carried on to where the answer begins, past any place for a thought."""
    prompted, opening, _ = seams(tokenizer)
    kept = len(prompt) - len(prompted)
    done = prompt[kept:] != prompted or (opening and prompt[-len(opening) :] == opening)
    return prompt if done else prompt[:kept] + opening


def response_template(model: Model, tokenizer: Tokenizer) -> Mapping[str, Any] | None:
    """How a reply divides into reasoning, tool calls and its answer: the tokenizer's own, or its family's."""
    own: Mapping[str, Any] | None = getattr(tokenizer, "response_template", None)
    if own or not re.search("think|thought|tool", str(tokenizer.chat_template)):  # which spares a slow import
        return own
    from transformers.cli.serving.utils import get_response_template

    return get_response_template(tokenizer, model.config)
