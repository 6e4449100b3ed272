"""Chat messages as logs hold them, made into plain roles and text.

Errors here read on from "line 7", as a `Problem`'s cause does.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tipguard.errors import TipGuardError
from tipguard.reading.rows import column_name, quoted
from tipguard.reading.text import is_damaged, parse_json

type Message = dict[str, str]  # a role and its content
type Prompt = str | list[Message]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer", "visitor"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "bot", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
CONTENT = (
    "content",
    "value",
    "parts",
    "refusal",
    "tool_calls",
    "function_call",
)  # a message has one of these
TEXT_TYPES = ("text", "input_text", "output_text")
PART_TEXT = ("text", "refusal", "content")  # the keys that may hold a part's text


class Turn(NamedTuple):
    role: str
    text: str
    calls: str = ""  # the tools that it calls, written out

    def message(self) -> Message:
        return {"role": self.role, "content": "\n".join(filter(None, (self.text, self.calls)))}


def as_text(value: object, what: str) -> str:
    """A string, or a number as it is written."""
    if not isinstance(value, str | int | float | None):
        raise TipGuardError(f"has a {type(value).__name__} as its {what}. Give text.")
    text = "" if value is None or value != value else str(value)  # pandas writes NaN for an empty cell
    if is_damaged(text):
        raise TipGuardError(f"has half a character (a lone surrogate) in its {what}. Remove it.")
    return text


def fields_of(value: object) -> dict[str, Any]:
    """Those of an object, by `column_name`. Any other value has none."""
    return {column_name(key): field for key, field in value.items()} if isinstance(value, dict) else {}


def _speaker(fields: dict[str, Any]) -> object:
    return fields.get("role") or fields.get("from") or fields_of(fields.get("author")).get("role")


def role_of(fields: dict[str, Any]) -> str | None:
    """A message's role, if it has one that is known."""
    return ROLES.get(str(_speaker(fields)).strip().lower())


def _content(content: object, what: str) -> str:
    """The text of a message. Parts that hold none, such as images, are left out."""
    texts, content = [], fields_of(content).get("parts", content)
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            fields = fields_of(part)
            part = next((fields[key] for key in PART_TEXT if isinstance(fields.get(key), str)), None)
            if part is None and fields.get("type", fields.get("content_type", "text")) in TEXT_TYPES:
                raise TipGuardError(f"has a part with no text in its {what}. Give OpenAI-style parts.")
        texts.append(as_text(part, what))
    return "\n".join(filter(None, texts))


def _turn(message: object, number: int) -> Turn:
    what, fields = f"message {number}", fields_of(message)
    if _speaker(fields) is None or fields.keys().isdisjoint(CONTENT):
        raise TipGuardError(f"has no role or no content in {what}. Give each message both.")
    if (known := role_of(fields)) is None:
        role = quoted(_speaker(fields))
        raise TipGuardError(f"has the role {role} in {what}. Use system, user, assistant or tool.")
    said = (fields.get(key) for key in CONTENT[:4])
    text = _content(next((one for one in said if one not in (None, "", [])), None), what)
    calls = fields.get("tool_calls") or fields.get("function_call")
    return Turn(known, text, as_text(json.dumps(calls, ensure_ascii=False), what) if calls else "")


def as_turns(messages: object) -> list[Turn]:
    """A list of messages, or a table's cell that holds one as JSON."""
    if isinstance(messages, str):
        messages = parse_json(messages) if messages else None
    if not isinstance(messages, list):
        raise TipGuardError("has no list as its messages. Give objects, each with a role and content.")
    return [_turn(message, number) for number, message in enumerate(messages, 1)]


def as_script(messages: Sequence[Message]) -> str:
    """A conversation for a model with no chat template, up to where the assistant speaks next."""
    return "".join(f"{one['role'].title()}:\n{one['content']}\n\n" for one in messages) + "Assistant:\n"


def alternating(messages: Sequence[Message]) -> list[Message]:
    """A conversation that a strict template takes: user and assistant in turn, the user first and last."""
    sides = groupby(messages, lambda message: "assistant" if message["role"] == "assistant" else "user")
    merged = [{"role": role, "content": "\n\n".join(one["content"] for one in run)} for role, run in sides]
    silent = [{"role": "user", "content": ""}]
    return silent * (merged[0]["role"] != "user") + merged + silent * (merged[-1]["role"] != "user")
