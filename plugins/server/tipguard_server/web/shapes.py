"""Replies in the shapes of OpenAI's two completion APIs, whole and in chunks."""

import time
from collections.abc import Sequence
from typing import Any

from tipguard_server.generation.jobs import FinishedChoice, Job, Piece
from tipguard_server.schema import ChatAsk

type Json = dict[str, Any]


def _usage(finished: Sequence[FinishedChoice]) -> Json:
    prompt = sum(one.prompt_tokens for one in finished)
    completion = sum(one.completion_tokens for one in finished)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _gravity(one: FinishedChoice) -> tuple[bool, float]:
    return one.finish_reason == "content_filter", max(one.verdict["peak_risk"].values(), default=0)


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

    def whole(self, finished: Sequence[FinishedChoice]) -> Json:
        """With several prompts, each choice has its own `tipguard` field, and the top one is the worst."""
        choices = [
            self._choice(one.choice, one.text, one.finish_reason)
            | ({"tipguard": one.verdict} if len(finished) > 1 else {})
            for one in finished
        ]
        worst = max(finished, key=_gravity).verdict
        return self._head | {"choices": choices, "usage": _usage(finished), "tipguard": worst}

    def opening(self) -> list[Json]:
        choice = self._choice(0, "") | {"delta": {"role": "assistant", "content": ""}}
        return [self._head | {"choices": [choice]}] if self._chat else []

    def chunk(self, news: Piece | FinishedChoice) -> Json:
        if isinstance(news, Piece):
            choice, field = self._choice(news.choice, news.text), {"tokens": news.tokens}
        else:
            choice, field = self._choice(news.choice, None, news.finish_reason), news.verdict
        return self._head | {"choices": [choice], "tipguard": field}

    def closing(self, finished: Sequence[FinishedChoice]) -> list[Json]:
        return [self._head | {"choices": [], "usage": _usage(finished)}] if self._with_usage else []
