"""The requests of OpenAI's two completion APIs. What the server cannot honour is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tipguard_server.errors import ApiError
from tipguard_server.settings import MAX_LABEL_LENGTH, MAX_MESSAGES, MAX_PROMPTS, MAX_STOP_LENGTH, MAX_STOPS

GREEDY_BELOW = 1e-4  # a lower temperature can overflow the scores

type Label = Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]
type Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
type TokenIds = Annotated[list[int], Field(fail_fast=True)]


class Strict(BaseModel):
    """Refuses unknown fields, but for those in `NEUTRAL` at a value that asks for nothing. Null is unset."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            neutral = cls.NEUTRAL.get(name, ())
            if value is None or any(value == one and (value is False) == (one is False) for one in neutral):
                continue
            if name not in cls.model_fields:
                name = name[:MAX_LABEL_LENGTH]
                advice = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                message = f"This server cannot honour `{name}`. Leave it out{advice}."
                raise ApiError(400, "unsupported_parameter", message, name)
            kept[name] = value
        return kept


class Part(Strict):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") != "text":
            message = 'This server reads text alone. Send only content parts of type "text".'
            raise ApiError(400, "unsupported_value", message, "messages")
        return given


class Message(Strict):
    NEUTRAL = {"tool_calls": ([],), "annotations": ([],)}  # clients send a reply back as they received it

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(fail_fast=True)
    name: Label | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": "\n".join(part.text for part in self.content)}
        return message if self.name is None else {**message, "name": self.name}


class StreamOptions(Strict):
    NEUTRAL = {"include_obfuscation": (False,)}

    include_usage: bool = False


class Ask(Strict):
    """The fields that both APIs share."""

    NEUTRAL = {"n": (1,), "logit_bias": ({},)}

    model: Label | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Label | None = None
    metadata: dict[Label, Label] = Field({}, max_length=16)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as failure:
            error = failure.errors(include_input=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
        param = param.removeprefix(".")[:MAX_LABEL_LENGTH]
        if not param:
            raise ApiError(400, "invalid_json", f"The body must be one JSON object. {error['msg']}.")
        code = "missing_required_parameter" if error["type"] == "missing" else "invalid_value"
        raise ApiError(400, code, f"Invalid `{param}`: {error['msg']}.", param)

    def token_limit(self) -> tuple[str, int | None]:
        """The field that limits the reply's length, and its value."""
        return "max_tokens", self.max_tokens

    def sampling(self, usual_temperature: float | None) -> dict[str, Any]:
        """Arguments for `generate`. What the request leaves out comes from the model's generation config."""
        given = self.model_dump(include={"repetition_penalty"}, exclude_none=True)
        temperature = usual_temperature if self.temperature is None else self.temperature
        if temperature is not None and temperature < GREEDY_BELOW:
            return {**given, "do_sample": False}
        given |= self.model_dump(include={"temperature", "top_p", "min_p"}, exclude_none=True)
        if self.top_k is not None:
            given["top_k"] = max(self.top_k, 0)  # other servers spell "no limit" -1
        return {**given, "do_sample": True}


class ChatAsk(Ask):
    NEUTRAL = Ask.NEUTRAL | {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    safety_identifier: Label | None = None

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super().token_limit()
        if self.max_tokens not in (None, self.max_completion_tokens):
            message = "`max_tokens` and `max_completion_tokens` differ. Give one of them."
            raise ApiError(400, "invalid_value", message, "max_tokens")
        return "max_completion_tokens", self.max_completion_tokens


class TextAsk(Ask):
    NEUTRAL = Ask.NEUTRAL | {"best_of": (1,), "echo": (False,), "suffix": ("",), "logprobs": (False,)}

    prompt: list[str | TokenIds] = Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        """A prompt is a string or a list of token ids, and the field holds one or several."""
        several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if several else [prompt]
