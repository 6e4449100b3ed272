"""OpenAI's Responses API, for text: its requests as chats, and its replies."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from pydantic import Field, field_validator

from tipguard_server.generation.jobs import FinishedChoice, Job, Piece
from tipguard_server.protocol.completions import OPERATORS, ChatAsk
from tipguard_server.protocol.fields import Body, Fields, Json, Label, refusal
from tipguard_server.protocol.messages import Format, Message, Messages

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _Text(Fields):
    format: Format = Format()

    @field_validator("format", mode="before")
    @classmethod
    def _nested(cls, given: Any) -> Any:
        return given | {"json_schema": given} if isinstance(given, dict) else given


class _Reasoning(Fields):
    effort: Label | None = None


class ResponseAsk(Body):
    REFUSED = OPERATORS | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),  # nothing is stored
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "background": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: Messages
    instructions: str = ""
    max_output_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    stream: bool = False
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    user: Label | None = None
    safety_identifier: Label | None = None
    metadata: dict[Label, Label] = Field(default={}, max_length=16)

    @field_validator("input", mode="before")
    @classmethod
    def _as_messages(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return [{"role": "user", "content": given}] if isinstance(given, str) else given
        if any(isinstance(item, dict) and item.get("type", "message") != "message" for item in given):
            raise refusal("input", "Send only messages here, and use /v1/chat/completions for tools.")
        return given

    def as_chat(self) -> ChatAsk:
        alike = {name: getattr(self, name) for name in type(self).model_fields.keys() & ChatAsk.model_fields}
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        return ChatAsk.model_construct(
            messages=system + self.input,
            max_tokens=self.max_output_tokens,
            response_format=self.text.format,
            reasoning_effort=self.reasoning.effort,
            **alike,
        )


class ResponseShapes:
    """One message with one part."""

    def __init__(self, job: Job, model: str) -> None:
        self._numbers, self._item_id = itertools.count(), f"msg-{job.id}"
        self._place = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        self._head: Json = {
            "id": job.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._head |= {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "error": None}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, status: str, *parts: Json) -> Json:
        return {
            "id": self._item_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": parts,
        }

    def whole(self, finished: Sequence[FinishedChoice]) -> Json:
        (one,) = finished
        cause = _INCOMPLETE.get(one.finish_reason)
        status = "incomplete" if cause else "completed"
        part = _part(one.text) if one.refusal is None else {"type": "refusal", "refusal": one.refusal}
        return self._head | {
            "status": status,
            "incomplete_details": cause and {"reason": cause},
            "output": [self._item(status, part)],
            "usage": {
                "input_tokens": one.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": one.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": one.reasoning_tokens},
                "total_tokens": one.prompt_tokens + one.completion_tokens,
            },
            "tipguard": one.verdict,
        }

    def opening(self) -> list[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        return [
            *(self._event(kind, response=response) for kind in ("created", "in_progress")),
            self._event("output_item.added", output_index=0, item=self._item("in_progress")),
            self._event("content_part.added", part=_part(""), **self._place),
        ]

    def chunks(self, news: Piece | FinishedChoice) -> list[Json]:
        if isinstance(news, Piece):
            fields = {"delta": news.text, "logprobs": [], **self._place}
            return [self._event("output_text.delta", **fields)] if news.text else []
        response = self.whole([news])
        (item,) = response["output"]
        return [
            self._event("output_text.done", text=news.text, logprobs=[], **self._place),
            self._event("content_part.done", part=item["content"][0], **self._place),
            self._event("output_item.done", output_index=0, item=item),
            self._event(response["status"], response=response),
        ]

    def closing(self, finished: Sequence[FinishedChoice]) -> list[Json]:
        return []


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}
