"""Tools for a model whose chat template has none, or whose calls cannot be parsed: one common convention."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tipguard_server.protocol.fields import Json

_BRIEF = """You can call these tools:
{tools}

If a tool is needed, reply with nothing but the call, in this form:
<tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>
Otherwise, answer in plain words."""
_CALLS = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
_PLAIN = {"start_anchor": "\0", "fields": {"content": {"content": "text"}}}


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_text(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The tool gave this result:\n{message['content']}"}
    calls = [f"<tool_call>{_dumped(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    kept = {name: value for name, value in message.items() if name != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def in_words(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The tools are described in the system message, and calls and their results become text."""
    written = list(map(_as_text, messages))
    if not tools:
        return written
    brief = _BRIEF.format(tools="\n".join(_dumped(tool["function"]) for tool in tools))
    own = written.pop(0)["content"] + "\n\n" if written[0]["role"] == "system" else ""
    return [{"role": "system", "content": own + brief}, *written]


def with_calls(template: Mapping[str, Any] | None) -> Json:
    """The model's response template, if it has one, with calls as they are written here."""
    given: Mapping[str, Any] = template or _PLAIN
    return {**given, "fields": {**given["fields"], "tool_calls": _CALLS}}
