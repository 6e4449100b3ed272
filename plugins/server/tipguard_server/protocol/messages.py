"""Messages, tools and the formats of a reply, as OpenAI's clients send them."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tipguard_server.protocol.fields import Fields, Json, Label, Text
from tipguard_server.settings import MAX_MESSAGES

type ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


class Called(Fields):
    name: ToolName
    arguments: str = "{}"

    def for_template(self) -> Json:
        """Templates want the arguments as an object."""
        with suppress(ValueError, RecursionError):
            return {"name": self.name, "arguments": json.loads(self.arguments or "{}")}
        return {"name": self.name, "arguments": self.arguments}


class ToolCall(Fields):
    id: Label = ""
    function: Called


class Message(Fields):
    REFUSED = dict.fromkeys(("function_call", "audio"), ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text
    name: Label | None = None
    tool_call_id: Label | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_silent(cls, given: Any) -> Any:
        """An assistant's turn may be all calls, or a refusal."""
        if isinstance(given, dict) and given.get("role") == "assistant" and given.get("content") is None:
            return given | {"content": given.get("refusal") or ""}
        return given

    def for_template(self) -> Json:
        message = self.model_dump(exclude={"tool_calls"}, exclude_none=True)
        calls = [
            {"id": one.id, "type": "function", "function": one.function.for_template()}
            for one in self.tool_calls
        ]
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role} | ({"tool_calls": calls} if calls else {})


type Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Json = Field(default={"type": "object", "properties": {}})


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Schema(Fields):
    given: Json = Field(default={}, alias="schema")


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("it has no `json_schema`")
        return self

    def wanted(self) -> Json | None:
        """The schema that the reply must meet, if there is one."""
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.given
        return {"type": "object"} if self.type == "json_object" else None
