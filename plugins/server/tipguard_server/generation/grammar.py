"""Holding a reply to a JSON schema, by llguidance."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from tipguard.errors import TipGuardError
from tipguard.hf.loading import Tokenizer
from tipguard.model.pieces import shared_length
from tipguard_server.errors import ApiError
from tipguard_server.protocol.fields import Json

# Given a choice of white space, a small model may write nothing else.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
LONGEST_CAUSE = 300  # characters


def of_schema(schema: Json) -> str:
    return f"start: %json {json.dumps(schema | _SPACING)}"


def of_call(functions: Mapping[str, Json]) -> str:
    """A call of any of the `functions`, which are given by name with their parameters."""
    openings = (json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in functions)
    calls = " | ".join(f'{opening} arguments_{at} "}}"' for at, opening in enumerate(openings))
    schemas = (json.dumps({"type": "object"} | own | _SPACING) for own in functions.values())
    return "\n".join([f"start: {calls}", *(f"arguments_{at}: %json {own}" for at, own in enumerate(schemas))])


class Grammars:
    def __init__(self, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> None:
        self._given: Any = tokenizer, max(size, len(tokenizer)), list(ends)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return llguidance.hf.from_tokenizer(*self._given)

    def processor(self, grammar: str, prompt_length: int, param: str) -> Grammar:
        matcher = LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:LONGEST_CAUSE]
            raise ApiError(
                400, "invalid_value", f"The schema in `{param}` cannot be followed: {cause}", param
            )
        return Grammar(matcher, prompt_length)


class Grammar:
    """A logits processor that follows rewinds. It runs before the guard, which never lifts a token."""

    def __init__(self, matcher: LLMatcher, prompt_length: int) -> None:
        self._matcher, self._start, self._taken = matcher, prompt_length, list[int]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        reply, matcher = input_ids[0, self._start :].tolist(), self._matcher
        if (kept := shared_length(reply, self._taken)) < len(self._taken):
            matcher.rollback(len(self._taken) - kept)
        self._taken = reply
        matcher.consume_tokens(reply[kept:])
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
        if matcher.is_error():
            raise TipGuardError("The reply could not be held to its schema.")
        return scores.masked_fill(allowed[: scores.shape[1]].to(scores.device) == 0, -torch.inf)
