"""What passes between the web server and the model."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from tipguard_server.errors import ApiError
from tipguard_server.protocol.completions import ChatAsk, TextAsk
from tipguard_server.protocol.fields import Json

if TYPE_CHECKING:
    from tipguard.hf.stream.request import Request

type Likely = list[tuple[str, float]]  # a token and its log probability, and then the likeliest in its place


class Choice(NamedTuple):
    """One reply that is wanted. If it has a `structure`, it is sent whole or not at all."""

    request: Request
    structure: Literal["json", "call"] | None = None


class Piece(NamedTuple):
    """Text that the guard has released, and its tokens."""

    choice: int
    text: str
    reasoning: str
    tokens: list[Json]
    logprobs: list[Likely]


class FinishedChoice(NamedTuple):
    """A finished reply."""

    choice: int
    text: str
    reasoning: str
    calls: list[Json]
    refusal: str | None  # the fallback, in place of a structure that is withheld
    logprobs: list[Likely]
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    verdict: Json  # the response's `tipguard` field


type News = Piece | FinishedChoice | ApiError | None  # None: nothing more will come


@dataclass(eq=False)
class Job:
    """One request. It is made on the event loop, and the model's thread posts its news."""

    id: str
    ask: ChatAsk | TextAsk
    choices: Sequence[Choice]
    conversation: str | None
    cancelled: bool = False  # its replies end at their next step
    ended: int = 0  # of its choices
    news: asyncio.Queue[News] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def post(self, news: News) -> None:
        """Never waits, so that a client who reads slowly does not hold the model up."""
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.news.put_nowait, news)
