"""Replies in the shapes of OpenAI's two completion APIs, whole and in chunks."""

import time
from collections.abc import Sequence
from typing import Any

from tipguard_server.jobs import Ending, Job, Piece
from tipguard_server.schema import ChatAsk

type Json = dict[str, Any]


def _usage(endings: Sequence[Ending]) -> Json:
    prompt = sum(ending.prompt_tokens for ending in endings)
    completion = sum(ending.completion_tokens for ending in endings)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class Shapes:
    def __init__(self, job: Job, model: str) -> None:
        self._chat, self._streamed = isinstance(job.ask, ChatAsk), job.ask.stream
        chat_kind = "chat.completion.chunk" if self._streamed else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        self._head: Json = {"id": job.id, "object": kind, "created": int(time.time()), "model": model}
        self._with_usage = job.ask.stream_options.include_usage
        if self._with_usage:
            self._head["usage"] = None

    def _choice(self, index: int, text: str | None, finish_reason: str | None = None) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        if not self._chat:
            return choice | {"text": text or ""}
        if self._streamed:
            return choice | {"delta": {} if text is None else {"content": text}}
        return choice | {"message": {"role": "assistant", "content": text, "refusal": None}}

    def whole(self, endings: Sequence[Ending]) -> Json:
        """With several prompts, each choice has its own `tipguard` field, and the top one is the worst."""
        choices = [
            self._choice(ending.choice, ending.text, ending.finish_reason)
            | ({"tipguard": ending.verdict} if len(endings) > 1 else {})
            for ending in endings
        ]
        worst = max(
            (ending.verdict for ending in endings), key=lambda one: max(one["peak_risk"].values(), default=0)
        )
        return self._head | {"choices": choices, "usage": _usage(endings), "tipguard": worst}

    def opening(self) -> list[Json]:
        choice = self._choice(0, "") | {"delta": {"role": "assistant", "content": ""}}
        return [self._head | {"choices": [choice]}] if self._chat else []

    def chunk(self, news: Piece | Ending) -> Json:
        if isinstance(news, Piece):
            choice, field = self._choice(news.choice, news.text), {"tokens": news.tokens}
        else:
            choice, field = self._choice(news.choice, None, news.finish_reason), news.verdict
        return self._head | {"choices": [choice], "tipguard": field}

    def closing(self, endings: Sequence[Ending]) -> list[Json]:
        return [self._head | {"choices": [], "usage": _usage(endings)}] if self._with_usage else []
