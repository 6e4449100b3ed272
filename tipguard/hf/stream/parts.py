"""Telling a reply's answer from its reasoning and its tool calls, by the response parser of transformers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from tipguard.hf.templates import REASONING


class Form(NamedTuple):
    """What is needed to parse one reply."""

    template: Mapping[str, Any]
    prefix: str  # the prompt, which may have opened a thought
    tools: Sequence[Any] = ()

    def parser(self) -> Any:
        return ResponseParser(dict(self.template), self.prefix, tools=list(self.tools))

    def is_thinking(self, text: str) -> bool:
        """Whether a thought is open at the end of `text`, special tokens included."""
        parser = self.parser()
        try:
            events = [*parser.initial_events, *parser.feed(text)]
        except ValueError:
            return False
        return bool(events) and events[-1]["field"] in REASONING and events[-1]["type"] != "region_close"

    def closing(self) -> str:
        """The mark that ends a thought, if it is a fixed one."""
        marks = [own.get("close", "") for name, own in self.template["fields"].items() if name in REASONING]
        return next((mark if isinstance(mark, str) else mark[0] for mark in marks), "")


class Parts:
    """Takes the text that has been released. A tool call that cannot be parsed stays a part of the answer."""

    def __init__(self, form: Form) -> None:
        self.calls: list[dict[str, Any]] = []
        self._parser: Any | None = form.parser()
        self._specials: set[str] = set()
        self._unsorted = ""  # fed since the last text that was handed on, or the last call
        self._answered = False

    def feed(self, text: str | None, special: bool = False) -> tuple[str, str]:
        """What `text` adds to the answer and to the reasoning. `None` ends the reply."""
        if special and text:
            self._specials.add(text)
        self._unsorted += text or ""
        try:
            if self._parser is not None:
                return self._sort(self._parser.finalize()[1] if text is None else self._parser.feed(text))
        except LookupError, ValueError:
            self._parser = None
        answer, self._unsorted = self._plain(self._unsorted), ""
        return answer, ""

    def _plain(self, text: str) -> str:
        for special in self._specials:
            text = text.replace(special, "")
        return text

    def _sort(self, events: list[dict[str, Any]]) -> tuple[str, str]:
        answer = reasoning = ""
        for event in events:
            field, text = event["field"], event.get("text", "")
            if field == "content":
                answer += self._plain(text if self._answered or answer else text.lstrip())
            elif field in REASONING:
                reasoning += self._plain(text)
            elif field == "tool_calls" and "value" in event:
                found = event["value"] if isinstance(event["value"], list) else [event["value"]]
                self.calls += [_call(one) for one in found]
                self._unsorted = ""
            if text and field in ("content", *REASONING):
                self._unsorted = self._unsorted.partition(text)[2]
        self._answered |= bool(answer)
        return answer, reasoning


def _call(found: Any) -> dict[str, Any]:
    function = found.get("function", found) if isinstance(found, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("The call names no tool.")
    return {"name": function["name"], "arguments": function.get("arguments", {})}
