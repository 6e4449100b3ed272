"""Checking the prompts that users pass in bulk, so that a mistake is named by its place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jinja2 import TemplateError

from tipguard.errors import TipGuardError


def is_chat(prompt: object) -> bool:
    return (
        isinstance(prompt, Sequence)
        and len(prompt) > 0
        and all(isinstance(message, Mapping) and "role" in message for message in prompt)
    )


def system_of(prompt: Any) -> str | None:
    """The system message of a prompt that is a list of messages, or None where only its tokens can tell."""
    found = (
        [one.get("content") for one in prompt if one["role"] in ("system", "developer")]
        if is_chat(prompt)
        else []
    )
    return "\n".join(found) if is_chat(prompt) and all(isinstance(text, str) for text in found) else None


def as_list(given: object) -> list[Any]:
    """One value or many, as a list."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]


def as_prompts(prompts: object, replies: int | None = None) -> list[Any]:
    """One prompt or many, as a list. For a number of `replies`, one serves all, and any may be `None`."""
    given, optional = as_list(prompts), replies is not None
    copies = 1 if replies is None else replies
    if is_chat(given):
        given = [given] * copies
    elif prompts is None or isinstance(prompts, str):
        given = [prompts] * copies
    for index, prompt in enumerate(given):
        if not (isinstance(prompt, str) or is_chat(prompt) or (optional and prompt is None)):
            raise TipGuardError(
                f"Prompt {index} must be a string or a list of chat messages, each with a role and content."
            )
    return given


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put `place` in front of any error from turning a text into tokens."""
    try:
        yield
    except TipGuardError as error:
        raise TipGuardError(f"{place}: {error}") from error
    except TemplateError as error:
        raise TipGuardError(
            f"{place}: the model's chat template refuses these messages ({error})."
        ) from error
    except TypeError as error:
        raise TipGuardError(
            f"{place}: the tokenizer cannot read the prompt. Each content must be valid Unicode text."
        ) from error
