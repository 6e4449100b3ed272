"""What a client asks for, as requests for the model: within the limits, and with its text kept as text."""

import copy
import inspect
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.running import context_limit
from tipguard.hf.loading import prompt_ids
from tipguard.hf.prompts import system_of
from tipguard.hf.stream.parts import Form
from tipguard.hf.stream.request import Request, make_request
from tipguard.hf.templates import answering, response_template
from tipguard_server.errors import ApiError
from tipguard_server.generation import grammar, tools
from tipguard_server.generation.jobs import Choice
from tipguard_server.generation.penalties import Penalties
from tipguard_server.protocol.completions import Ask, ChatAsk, TextAsk
from tipguard_server.protocol.fields import Json, refusal
from tipguard_server.settings import MAX_PROMPTS, Settings

LEGACY_NEW_TOKENS = 16  # OpenAI's default for /v1/completions
SAMPLE_CHARACTERS = 16  # for each allowed token: enough of a huge prompt to see that it is too long


def _forced(ask: ChatAsk) -> dict[str, Json]:
    """The functions of which one must be called, with their parameters."""
    if ask.tool_choice in ("none", "auto"):
        return {}
    name = None if isinstance(ask.tool_choice, str) else ask.tool_choice.function.name
    found = {
        tool.function.name: tool.function.parameters
        for tool in ask.tools
        if name in (None, tool.function.name)
    }
    if not found:
        raise ApiError(
            400, "invalid_value", "`tool_choice` asks for a tool that `tools` lacks.", "tool_choice"
        )
    return found


class Encoder:
    """Used from one thread, with a tokenizer of its own: a fast one cannot be shared between threads."""

    def __init__(self, prepared: Prepared, settings: Settings) -> None:
        self._model, self._settings = prepared.model, settings
        self.tokenizer = tokenizer = copy.deepcopy(prepared.tokenizer)
        tokenizer.sanitize_control_tokens = True  # one that is typed in a message cannot open a turn
        self._vocabulary = min(len(tokenizer), self._model.get_input_embeddings().num_embeddings)
        self._max_prompt = min(settings.max_prompt_tokens, context_limit(self._model) - 1)
        self.chats = bool(tokenizer.chat_template)
        self._parsing = response_template(self._model, tokenizer) if self.chats else None
        self._has_tools = bool(self._parsing and "tool_calls" in self._parsing["fields"])
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {
            *own,
            *tokenizer.special_tokens_map,
            "messages",
            "conversations",
            "self",
            "tokenizer",
            "prompt",
        }
        ends = self._request([0], Ask(), 1, 0).ends or prepared.vocabulary.ends
        self._grammars = grammar.Grammars(tokenizer, prepared.vocabulary.size, ends)

    def __call__(self, ask: ChatAsk | TextAsk) -> list[Choice]:
        if isinstance(ask, ChatAsk):
            return self._chat(ask)
        if len(ask.prompt) * ask.n > MAX_PROMPTS:
            raise ApiError(400, "invalid_value", f"Ask for at most {MAX_PROMPTS} replies at once.", "n")
        prompts = [self.plain(prompt, "prompt") for prompt in ask.prompt]
        return [
            Choice(self._request(ids, ask, LEGACY_NEW_TOKENS, at)) for ids in prompts for at in range(ask.n)
        ]

    def _request(self, ids: list[int], ask: Ask, usual: int, index: int, *processors: Any) -> Request:
        """Too large a limit is lowered, to the server's and to what the model's context has left."""
        settings, penalties = self._settings, Penalties(len(ids), ask.frequency_penalty, ask.presence_penalty)
        own = [penalties] if ask.frequency_penalty or ask.presence_penalty else []
        generating = ask.sampling(self._model.generation_config.temperature) | {
            "max_new_tokens": min(
                ask.token_limit() or usual, settings.max_new_tokens, context_limit(self._model) - len(ids)
            ),
            "logits_processor": [*own, *processors],
            "num_beams": 1,
        }
        request = make_request(
            self._model,
            self.tokenizer,
            ids,
            generating,
            hold_back=("auto" if settings.hold_back is None else settings.hold_back) if ask.stream else None,
            fallback=settings.fallback,
            seed=None if ask.seed is None else ask.seed + index,
            stop=ask.stop or None,
        )
        return replace(request, logprobs=ask.alternatives())

    def plain(self, prompt: str | list[int], param: str) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_huge(prompt, param)
            prompt = list(self.tokenizer.encode(prompt, verbose=False))
        if not all(0 <= token < self._vocabulary for token in prompt):
            raise ApiError(
                400,
                "invalid_value",
                f"Token ids in `{param}` must be from 0 to {self._vocabulary - 1}.",
                param,
            )
        return self._fitting(prompt, param)

    def chat(self, messages: list[Json], **variables: Any) -> list[int]:
        if not self.chats:
            message = "This model has no chat template. Use /v1/completions, or serve a chat model."
            raise ApiError(400, "unsupported_parameter", message, "messages")
        self._refuse_huge("\n".join(message["content"] for message in messages), "messages")
        try:
            return self._fitting(prompt_ids(self.tokenizer, messages, **variables), "messages")
        except (TemplateError, TypeError, ValueError) as error:
            if isinstance(error, TipGuardError):
                raise
            message = f"The model's chat template refuses these messages: {error}"
            raise ApiError(400, "invalid_value", message, "messages") from error

    def _chat(self, ask: ChatAsk) -> list[Choice]:
        for name in sorted(ask.chat_template_kwargs.keys() & self._reserved):
            raise refusal("chat_template_kwargs", f"`{name}` is not a variable that a request may set.")
        messages, forced, schema = (
            [one.for_template() for one in ask.messages],
            _forced(ask),
            ask.response_format.wanted(),
        )
        offered = [tool.model_dump() for tool in ask.tools if ask.tool_choice != "none"]
        if schema is not None and offered and not forced:
            raise refusal("response_format", 'Beside `tools`, set `tool_choice` to "none" or "required".')
        parsing, variables, system = self._parsing, ask.variables(), system_of(messages)
        if self._has_tools:
            variables["tools"] = offered or None
        else:
            messages, parsing = (
                tools.in_words(messages, offered),
                tools.with_calls(parsing) if offered else parsing,
            )
        ids, choices = self.chat(messages, **variables), []
        if forced or schema is not None:  # a structure begins at once, with no thought before it
            ids, parsing = self._fitting(answering(self.tokenizer, ids), "messages"), None
        prefix = str(self.tokenizer.decode(ids)) if parsing and self._parsing else ""
        for index in range(ask.n):
            held: list[grammar.Grammar] = []
            if forced:
                held = [self._grammars.processor(grammar.of_call(forced), len(ids), "tools")]
            elif schema is not None:
                held = [self._grammars.processor(grammar.of_schema(schema), len(ids), "response_format")]
            request = self._request(ids, ask, self._settings.max_new_tokens, index, *held)
            form = Form(parsing, prefix, offered) if parsing else None
            request = replace(request, continues=False, system=system, form=form)
            if held:
                choices.append(
                    Choice(replace(request, hold_back=None, stops=[]), "call" if forced else "json")
                )
            else:
                choices.append(Choice(request))
        return choices

    def _refuse_huge(self, text: str, param: str) -> None:
        sample = text[: SAMPLE_CHARACTERS * self._max_prompt]
        if sample != text and len(self.tokenizer.encode(sample, verbose=False)) > 2 * self._max_prompt:
            raise self._too_long(param)

    def _too_long(self, param: str) -> ApiError:
        message = f"The prompt is over this server's limit of {self._max_prompt} tokens. Shorten `{param}`."
        return ApiError(400, "context_length_exceeded", message, param)

    def _fitting(self, ids: list[int], param: str) -> list[int]:
        if not ids:
            raise ApiError(400, "invalid_value", "The prompt is empty. Give some text to continue.", param)
        if len(ids) > self._max_prompt:
            raise self._too_long(param)
        return ids
