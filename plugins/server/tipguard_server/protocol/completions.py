"""The requests of OpenAI's two completion APIs."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from tipguard_server.errors import ApiError
from tipguard_server.protocol.fields import Body, Fields, Label, Refused, listed
from tipguard_server.protocol.messages import Format, Messages, Tool
from tipguard_server.settings import MAX_LOGPROBS, MAX_PROMPTS, MAX_STOP_LENGTH, MAX_STOPS, MAX_TOOLS

GREEDY_BELOW = 1e-4  # a lower temperature can overflow the scores
# These are the operator's to set. A client that tries must not think that it has.
OPERATORS: Refused = dict.fromkeys(
    ("tipguard", "policy", "basins", "mode", "strength", "hold_back", "retries"), ()
)
# With these, other servers change a reply.
_OTHERS: Refused = {
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar"), ()),
    **dict.fromkeys(("structured_outputs", "chat_template", "web_search_options", "audio"), ()),
    **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids", "documents"), ([],)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "continue_final_message", "echo"), (False,)),
    **dict.fromkeys(("min_tokens", "mirostat", "dry_multiplier"), (0,)),
    **dict.fromkeys(("best_of", "typical_p", "length_penalty", "repeat_penalty"), (1,)),
    "add_generation_prompt": (True,),
    "logit_bias": ({},),
}

type Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
type TokenIds = Annotated[list[int], Field(fail_fast=True)]


class StreamOptions(Fields):
    include_usage: bool = False


class Ask(Body):
    """The fields that every way of asking for a reply shares."""

    REFUSED = OPERATORS | _OTHERS

    n: int = Field(default=1, ge=1, le=MAX_PROMPTS)
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=1, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], BeforeValidator(listed)] = Field(default=[], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Label | None = None
    metadata: dict[Label, Label] = Field(default={}, max_length=16)

    def token_limit(self) -> int | None:
        return self.max_tokens

    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to give beside each; `None` for no log probabilities."""
        return None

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
    REFUSED = Ask.REFUSED | {"functions": ([],), "function_call": ("none", "auto"), "modalities": (["text"],)}

    messages: Messages
    max_completion_tokens: int | None = Field(default=None, ge=1)
    safety_identifier: Label | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = Format()
    reasoning_effort: Label | None = None
    chat_template_kwargs: dict[Label, bool | int | float | Label] = Field(default={}, max_length=16)

    def token_limit(self) -> int | None:
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            message = "`max_tokens` and `max_completion_tokens` differ. Give one of them."
            raise ApiError(400, "invalid_value", message, "max_tokens")
        return self.max_completion_tokens or self.max_tokens

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def variables(self) -> dict[str, Any]:
        """For the chat template. One that has no use for them ignores them."""
        effort: dict[str, Any] = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        if self.reasoning_effort == "none":
            effort = {"enable_thinking": False}
        return effort | self.chat_template_kwargs


class TextAsk(Ask):
    REFUSED = Ask.REFUSED | {"suffix": ("",), "response_format": ({"type": "text"},), "tools": ([],)}

    prompt: list[str | TokenIds] = Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        """A prompt is a string or a list of token ids, and the field holds one or several."""
        several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if several else [prompt]

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, count: Any) -> Any:
        return None if count is False else count

    def alternatives(self) -> int | None:
        return self.logprobs
