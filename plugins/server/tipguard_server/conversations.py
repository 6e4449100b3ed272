"""Telling which conversation a chat request continues, without keeping any of its text."""

import hashlib
import json
import secrets

from tipguard_server.protocol.completions import ChatAsk, TextAsk

REMEMBERED = 4096  # replies that a later request can be linked to


class Conversations:
    """Clients send the whole history each turn, so a keyed hash of it leads to the reply that ended it."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._names: dict[bytes, str] = {}

    def _digest(self, ask: ChatAsk, messages: list[dict[str, str]]) -> bytes:
        turns = [(message["role"], message["content"].strip()) for message in messages]
        content = json.dumps([ask.user, ask.safety_identifier, turns]).encode()
        return hashlib.blake2b(content, key=self._key, digest_size=16).digest()

    def name(self, ask: ChatAsk | TextAsk) -> str | None:
        """The name that the request gives, else that of the chat it continues, else a new one."""
        if "conversation" in ask.metadata or not isinstance(ask, ChatAsk):
            return ask.metadata.get("conversation")
        history = [message.for_template() for message in ask.messages]
        while history and history[-1]["role"] != "assistant":
            history.pop()
        return self._names.get(self._digest(ask, history)) or f"chat-{secrets.token_hex(6)}"

    def remember(self, ask: ChatAsk, reply: str, name: str) -> None:
        history = [
            *(message.for_template() for message in ask.messages),
            {"role": "assistant", "content": reply},
        ]
        self._names[self._digest(ask, history)] = name
        if len(self._names) > REMEMBERED:
            del self._names[next(iter(self._names))]
