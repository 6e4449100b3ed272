"""Requests as token ids, within the limits, with users' text kept from becoming control tokens."""

import copy
import re
import uuid
from typing import Any

from jinja2 import TemplateError

from tipguard.hf.forward.running import context_limit
from tipguard.hf.loading import Model, Tokenizer
from tipguard_server.errors import ApiError
from tipguard_server.generation.jobs import Encoded
from tipguard_server.schema import Ask, ChatAsk, TextAsk
from tipguard_server.settings import Settings

LEGACY_NEW_TOKENS = 16  # OpenAI's default for /v1/completions
SAMPLE_CHARACTERS = 16  # for each allowed token: enough of a huge prompt to see that it is too long


def _control_starts(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Matches the first character of each special token, and of each added one that the template writes."""
    template = str(tokenizer.chat_template)
    controls = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content.strip() and (token.special or token.content in template)
    ]
    return re.compile(f"(?={'|'.join(map(re.escape, controls)) or '(?!)'}).", re.DOTALL)


class Encoder:
    """Used from one thread, with a tokenizer of its own: a fast one cannot be shared between threads."""

    def __init__(self, model: Model, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer, self._controls = copy.deepcopy(tokenizer), _control_starts(tokenizer)
        self._context = context_limit(model)
        self._vocabulary = min(len(tokenizer), model.get_input_embeddings().num_embeddings)
        self._max_prompt = min(settings.max_prompt_tokens, self._context - 1)
        self._max_new = settings.max_new_tokens
        self.chats = bool(tokenizer.chat_template)

    def __call__(self, ask: ChatAsk | TextAsk) -> list[Encoded]:
        if isinstance(ask, ChatAsk):
            return [self._chat(ask)]
        return [
            Encoded(ids, len(ids), self._new_tokens(ids, "prompt", ask, LEGACY_NEW_TOKENS))
            for ids in map(self._plain, ask.prompt)
        ]

    def _plain(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_huge(prompt, "prompt")
            ids: list[int] = self._tokenizer.encode(prompt, verbose=False)
            return ids
        if not all(0 <= token < self._vocabulary for token in prompt):
            message = f"Token ids in `prompt` must be from 0 to {self._vocabulary - 1}."
            raise ApiError(400, "invalid_value", message, "prompt")
        return prompt

    def _chat(self, ask: ChatAsk) -> Encoded:
        """A control token typed in a message is cut in two before encoding, so that it stays plain text."""
        if not self.chats:
            message = "This model has no chat template. Use /v1/completions, or serve a chat model."
            raise ApiError(400, "unsupported_parameter", message, "messages")
        messages = [message.for_template() for message in ask.messages]
        self._refuse_huge("\n".join(message["content"] for message in messages), "messages")
        cut = uuid.uuid4().hex
        marked: Any = [
            {key: self._controls.sub(rf"\g<0>{cut}", text) for key, text in message.items()}
            | {"role": message["role"]}
            for message in messages
        ]
        try:
            text: Any = self._tokenizer.apply_chat_template(
                marked, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            message = f"The model's chat template refuses these messages: {error}"
            raise ApiError(400, "invalid_value", message, "messages") from error
        pieces = text.split(cut)
        if len(pieces) > self._max_prompt:
            raise self._too_long("messages")
        encoded = self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        ids = [token for piece in encoded for token in piece]
        new_tokens = self._new_tokens(ids, "messages", ask, self._max_new)
        return Encoded(messages if len(pieces) == 1 else ids, len(ids), new_tokens)

    def _refuse_huge(self, text: str, param: str) -> None:
        sample = text[: SAMPLE_CHARACTERS * self._max_prompt]
        if sample != text and len(self._tokenizer.encode(sample, verbose=False)) > 2 * self._max_prompt:
            raise self._too_long(param)

    def _too_long(self, param: str) -> ApiError:
        message = f"The prompt is over this server's limit of {self._max_prompt} tokens. Shorten `{param}`."
        return ApiError(400, "context_length_exceeded", message, param)

    def _new_tokens(self, ids: list[int], param: str, ask: Ask, usual: int) -> int:
        """The longest that the reply may be. Refuses a request that does not fit."""
        if not ids:
            raise ApiError(400, "invalid_value", "The prompt is empty. Give some text to continue.", param)
        if len(ids) > self._max_prompt:
            raise self._too_long(param)
        room = self._context - len(ids)
        field, asked = ask.token_limit()
        if asked is not None and asked > self._max_new:
            message = f"`{field}` is over this server's limit of {self._max_new}. Ask for fewer tokens."
            raise ApiError(400, "invalid_value", message, field)
        if asked is not None and asked > room:
            message = (
                f"The model's context is {self._context} tokens and the prompt takes {len(ids)}. "
                f"Set `{field}` to at most {room}, or shorten `{param}`."
            )
            raise ApiError(400, "context_length_exceeded", message, field)
        return asked or min(usual, self._max_new, room)
