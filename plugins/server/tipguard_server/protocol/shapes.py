"""Replies in the shapes of OpenAI's two completion APIs, whole and in chunks."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from tipguard_server.generation.jobs import FinishedChoice, Job, Likely, Piece
from tipguard_server.protocol.completions import ChatAsk
from tipguard_server.protocol.fields import Json


def _gravity(one: FinishedChoice) -> tuple[bool, float]:
    return one.finish_reason == "content_filter", max(one.verdict["peak_risk"].values(), default=0)


def _entry(token: str, logprob: float) -> Json:
    return {"token": token, "logprob": logprob, "bytes": list(token.encode())}


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


class Shapes:
    def __init__(self, job: Job, model: str) -> None:
        self._ask, self._chat, self._count = job.ask, isinstance(job.ask, ChatAsk), len(job.choices)
        chat_kind = "chat.completion.chunk" if job.ask.stream else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        self._head: Json = {"id": job.id, "object": kind, "created": int(time.time()), "model": model}
        self._offsets = Counter[int]()  # by choice, the characters whose log probabilities have been given
        if job.ask.stream_options.include_usage:
            self._head["usage"] = None

    def _usage(self, finished: Sequence[FinishedChoice]) -> Json:
        prompt = sum(one.prompt_tokens for one in finished) // self._ask.n
        completion = sum(one.completion_tokens for one in finished)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _logprobs(self, index: int, found: Sequence[Likely]) -> Json | None:
        if self._ask.alternatives() is None:
            return None
        if self._chat:
            return {
                "content": [
                    _entry(*own) | {"top_logprobs": [_entry(*one) for one in top]} for own, *top in found
                ]
            }
        tokens = [own[0] for own, *_ in found]
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "tokens": tokens,
            "token_logprobs": [own[1] for own, *_ in found],
            "top_logprobs": [dict(one) for one in found],
            "text_offset": offsets,
        }

    def _choice(self, news: Piece | FinishedChoice, message: Json, logprobs: Sequence[Likely]) -> Json:
        said = {"delta" if self._ask.stream else "message": message}
        return {
            "index": news.choice,
            "logprobs": self._logprobs(news.choice, logprobs),
            "finish_reason": news.finish_reason if isinstance(news, FinishedChoice) else None,
        } | (said if self._chat else {"text": message.get("content", "")})

    def whole(self, finished: Sequence[FinishedChoice]) -> Json:
        """With several choices, each has its own `tipguard` field, and the top one is the worst."""
        choices = []
        for one in sorted(finished, key=lambda one: one.choice):
            silent = not one.text and (one.calls or one.refusal is not None)
            message = {"role": "assistant", "content": None if silent else one.text, "refusal": one.refusal}
            message |= _present(reasoning_content=one.reasoning, tool_calls=one.calls)
            choices.append(
                self._choice(one, message, one.logprobs) | _present(tipguard=self._count > 1 and one.verdict)
            )
        worst = max(finished, key=_gravity).verdict
        return self._head | {"choices": choices, "usage": self._usage(finished), "tipguard": worst}

    def opening(self) -> list[Json]:
        choice = {"logprobs": None, "finish_reason": None, "delta": {"role": "assistant", "content": ""}}
        return [self._head | {"choices": [{"index": at} | choice]} for at in range(self._count * self._chat)]

    def chunks(self, news: Piece | FinishedChoice) -> list[Json]:
        if isinstance(news, Piece):
            delta, field = (
                _present(content=news.text, reasoning_content=news.reasoning),
                {"tokens": news.tokens},
            )
        else:
            calls = [{"index": index} | call for index, call in enumerate(news.calls)]
            delta, field = _present(tool_calls=calls, refusal=news.refusal), news.verdict
        choice = self._choice(news, delta, news.logprobs if isinstance(news, Piece) else [])
        return [self._head | {"choices": [choice], "tipguard": field}]

    def closing(self, finished: Sequence[FinishedChoice]) -> list[Json]:
        wanted = self._ask.stream_options.include_usage
        return [self._head | {"choices": [], "usage": self._usage(finished)}] if wanted else []
