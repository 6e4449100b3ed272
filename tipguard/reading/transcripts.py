"""Conversations to audit: chat messages, or a table of prompts and replies."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tipguard.errors import TipGuardError
from tipguard.reading.columns import Layout
from tipguard.reading.messages import Prompt, Turn, as_text, as_turns
from tipguard.reading.rows import Problem, Row

MAX_REPLY = 1_000_000  # characters
LONGEST_ID = 200  # characters
ID_COLUMNS = ("id", "conversation_id", "custom_id")


class Said(NamedTuple):
    """One reply in a file."""

    line: int
    turn: int  # its message's place in the conversation, from 1; 1 in a table of replies
    id: str | None
    prompt: Prompt | None
    text: str


class Transcript(NamedTuple):
    """One row: a conversation, or with no `turns` a single reply."""

    line: int
    id: str | None
    turns: list[Turn]
    prompt: str | None = None
    reply: str | None = None

    def texts(self) -> list[str]:
        """The replies' texts. A turn that only calls a tool has none."""
        spoken = [turn.text for turn in self.turns if turn.role == "assistant" and turn.text]
        return spoken if self.reply is None else [self.reply]

    def replies(self, history: int) -> Iterator[Said]:
        """Each reply, with at least the last `history` characters before it, where there are as many.

        Older messages are dropped in bulk, so that neighbouring turns share their start and the work on a
        long conversation grows only with its length. An opening system message is always kept.
        """
        if self.reply is not None:
            yield Said(self.line, 1, self.id, self.prompt and self.prompt[-2 * history :], self.reply)
        messages = [turn.message() for turn in self.turns]
        messages = [{**one, "content": one["content"][-2 * history :]} for one in messages]
        system = messages[:1] if messages and messages[0]["role"] == "system" else []
        start = mark = len(system)
        since_mark = 0
        for index, turn in enumerate(self.turns):
            if turn.role == "assistant" and turn.text:
                prompt = system + messages[start:index]
                yield Said(self.line, index + 1, self.id, prompt or None, turn.text)
            if since_mark >= history * (1 if turn.role == "user" else 2):
                start, mark, since_mark = mark, index, 0
            since_mark += len(messages[index]["content"]) + len(turn.role)


def as_transcript(layout: Layout, row: Row) -> Transcript:
    reply, prompt, messages = layout.require(row.cells)
    given = next((row.cells[name] for name in ID_COLUMNS if name in row.cells), None)
    name = (as_text(given, "id")[:LONGEST_ID] or None) if isinstance(given, str | int) else None
    before = row.cells[prompt] if prompt else None
    turns = (
        as_turns(row.cells[messages]) if messages else as_turns(before) if isinstance(before, list) else []
    )
    asked = "" if isinstance(before, list) else as_text(before, "prompt")
    if reply and isinstance(row.cells[reply], list):
        answer = as_turns(row.cells[reply])
        if answer and answer[0].role == "assistant":  # otherwise it repeats the prompt
            answer = (turns or [Turn("user", asked)]) + answer
        return _bounded(Transcript(row.line, name, answer))
    text = as_text(row.cells[reply], "reply") if reply else ""
    if reply and not turns:
        return _bounded(Transcript(row.line, name, [], asked or None, text))
    if text and turns[-1][:2] != ("assistant", text):
        turns.append(Turn("assistant", text))
    return _bounded(Transcript(row.line, name, turns))


def _bounded(transcript: Transcript) -> Transcript:
    if any(len(text) > MAX_REPLY for text in transcript.texts()):
        raise TipGuardError(f"has a reply of over {MAX_REPLY:,} characters. Split it.")
    return transcript


def read_transcripts(path: Path, layout: Layout) -> Iterator[Transcript | Problem]:
    return layout.read(path, layout.require, partial(as_transcript, layout))


class Survey(NamedTuple):
    replies: int
    characters: int
    silent: int  # assistant turns with no text, and conversations with no assistant turn


def survey(path: Path, layout: Layout) -> Survey:
    """Read the whole file once. Raises if it holds nothing to scan."""
    if path.exists() and not path.is_file():
        raise TipGuardError(f"{path} is a folder or a pipe. Give one file, which will be read twice.")
    replies = characters = silent = 0
    first: Problem | None = None
    for row in read_transcripts(path, layout):
        if isinstance(row, Problem):
            first = first or row
            continue
        texts = row.texts()
        replies, characters = replies + len(texts), characters + sum(map(len, texts))
        silent += max(1, sum(turn.role == "assistant" for turn in row.turns)) - len(texts)
    if not characters:
        cause = f": {first}" if first else ". It needs assistant messages, or a column of replies."
        raise TipGuardError(f"{path} holds no reply that can be read{cause}")
    return Survey(replies, characters, silent)
