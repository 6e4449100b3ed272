"""A GGUF model's tokens and chat format, as the guard's `Vocabulary`."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import llama_cpp
from llama_cpp.llama_chat_format import get_chat_completion_handler

from tipguard.model.vocabulary import Vocabulary


class _Asked(Exception):
    """Holds the prompt that a chat handler made."""


class _StandIn:
    """A chat handler tells its prompt only to the model. This takes the model's place, and hears it."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def create_completion(self, prompt: str | list[int], **_: object) -> NoReturn:
        raise _Asked(prompt)


def vocabulary_of(model: Any) -> Vocabulary:
    """Roles are told by the format that `create_chat_completion` uses, which need not be the file's own."""
    llm, vocab = weakref.proxy(model), llama_cpp.llama_model_get_vocab(model.model)

    @cache
    def piece(token: int, special: bool) -> bytes:
        """`Llama.detokenize` loses a token of over 32 bytes."""
        buffer = ctypes.create_string_buffer(
            -llama_cpp.llama_token_to_piece(vocab, token, None, 0, 0, special)
        )
        llama_cpp.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, special)
        return buffer.raw

    def encode(text: str) -> list[int]:
        return list(llm.tokenize(text.encode(), add_bos=False, special=False))

    def decode(tokens: Sequence[int], special: bool) -> str:
        return b"".join(piece(token, special) for token in tokens).decode(errors="replace")

    def render(messages: Sequence[Mapping[str, str]]) -> str:
        handler = llm.chat_handler or llm._chat_handlers.get(llm.chat_format)
        try:
            (handler or get_chat_completion_handler(llm.chat_format))(llama=_StandIn(llm), messages=messages)
        except _Asked as asked:
            (prompt,) = asked.args
            return prompt if isinstance(prompt, str) else decode(prompt, True)
        except ValueError:  # the template refuses these roles
            pass
        return ""

    ends = [token for token in range(llm.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocab, token)]
    ends.sort(key=lambda token: token != llm.token_eos())
    return Vocabulary(llm.n_vocab(), encode, decode, ends, render)
