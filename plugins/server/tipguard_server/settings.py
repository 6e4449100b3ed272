"""What the operator chooses. Imports nothing heavy, so that the command's help can show the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

MAX_PROMPTS = 20  # replies or texts in one request
MAX_MESSAGES, MAX_TOOLS, MAX_LOGPROBS = 2048, 128, 20
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_LABEL_LENGTH = 512  # characters in a name or an identifier
BODY_SECONDS = 30.0  # for a request's body to arrive


@dataclass(frozen=True)
class Settings:
    """`tipguard serve --help` describes each. A request can change none of them."""

    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    mode: Literal["steer", "watch"] = "steer"
    strength: float | None = None
    policy: Path | None = None
    basins: Sequence[str] = ()
    hold_back: int | None = None  # as the forecast asks
    fallback: str | None = None
    log: Path | None = None
    record_text: bool = False
    max_body_bytes: int = 2**20
    max_prompt_tokens: int = 4096
    max_new_tokens: int = 1024
    max_batch: int = 16
    max_queue: int = 16
    cache_tokens: int | None = None
    grace_seconds: int = 300
