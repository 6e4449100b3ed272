"""Conversations to audit: chat messages, or a table of prompts and replies."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tipguard.errors import TipGuardError
from tipguard.reading.columns import MESSAGES, PAIRS, SYSTEM, Layout, find
from tipguard.reading.messages import Prompt, Turn, as_text, as_turns
from tipguard.reading.rows import Problem, Row, quoted
from tipguard.reading.shapes import HISTORY, Found, conversations, loose_text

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
    history: int = 0  # how many of the first `turns` are only a prompt, since other rows hold them
    aside: Sequence[list[Turn]] = ()  # other ways in which it went, each up to one more reply

    def texts(self) -> list[str]:
        """The replies' texts. A turn that only calls a tool has none."""
        turns = [*self.turns[self.history :], *(other[-1] for other in self.aside)]
        spoken = [turn.text for turn in turns if turn.role == "assistant" and turn.text]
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
            if turn.role == "assistant" and turn.text and index >= self.history:
                prompt = system + messages[start:index]
                yield Said(self.line, index + 1, self.id, prompt or None, turn.text)
            if since_mark >= history * (1 if turn.role == "user" else 2):
                start, mark, since_mark = mark, index, 0
            since_mark += len(messages[index]["content"]) + len(turn.role)
        for other in self.aside:
            yield from Transcript(self.line, self.id, other, history=len(other) - 1).replies(history)


def _joined(found: list[Found], turns: list[Turn]) -> tuple[list[Turn], list[list[Turn]]]:
    """One conversation from its parts. A part may repeat those before it."""
    aside: list[list[Turn]] = []
    for part in sorted(found, key=lambda part: part.answers):
        if part.turns[: len(turns)] == turns or (
            part.answers and part.turns[:1] and part.turns[0].role != "assistant"
        ):
            aside += (
                [turns]
                if turns[-1:] and turns[-1].role == "assistant" and turns[-1] not in part.turns
                else []
            )
            turns = []
        aside += [turns + other for other in part.aside]
        turns = turns if part.turns and turns[-len(part.turns) :] == part.turns else turns + part.turns
    return turns, aside


def _searched(layout: Layout, cells: dict[str, Any]) -> dict[str, Any]:
    """The cells that may hold a part of the conversation."""
    reply = layout.reply_in(cells) if layout.reply else None
    if layout.prompt:
        return {name: cells[name] for name in (*layout.prompt_in(cells), layout.reply_in(cells)) if name}
    sides = {name for pair in PAIRS for name in pair} - {reply}
    kept = {name: cell for name, cell in cells.items() if name not in (*sides, HISTORY, reply)}
    return kept | ({f"{reply} reply": cells[reply]} if reply else {})


def as_transcript(layout: Layout, row: Row) -> Transcript:
    cells = row.cells
    given = next((cells[name] for name in ID_COLUMNS if name in cells), None)
    name = (as_text(given, "id")[:LONGEST_ID] or None) if isinstance(given, str | int) else None
    found = list(conversations(_searched(layout, cells)))
    plain = {key: cell for key, cell in cells.items() if not (found and any(conversations(cell, key, 1)))}
    reply = layout.reply_in(cells if layout.reply else plain)
    listing = None if layout.prompt else find(plain, MESSAGES, None, "the name 'messages'")
    if listing == "messages" or (listing and not found and not reply):
        as_turns(cells[listing])  # which says what is wrong with it
    if not found:
        layout.require(cells)

    asks = any(not part.answers for part in found) or HISTORY in cells
    prompts = [] if asks else [key for key in layout.prompt_in(cells) if key in plain]
    asked = "\n\n".join(filter(None, (as_text(cells[key], "prompt") for key in prompts)))
    brief = find(cells, SYSTEM, None, "the name 'system'")
    system = as_text(cells[brief], "system message") if brief and isinstance(cells[brief], str) else ""
    text = as_text(cells[reply], "reply") if reply and reply in plain else ""
    if not (found or system or HISTORY in cells):
        return _bounded(Transcript(row.line, name, [], asked or None, text if reply else None))

    turns, aside = _joined(found, cells.get(HISTORY) or [Turn("user", asked)] * bool(asked))
    if system and not any(turn.role == "system" for turn in turns):
        turns, aside = [Turn("system", system), *turns], [[Turn("system", system), *one] for one in aside]
    answered = bool(turns) and turns[-1].role == "assistant"
    history = len(turns) if HISTORY in cells or "guard_seconds" in cells else 0  # the second is our own log
    # Beside a whole conversation, "text" is often that same conversation, written out.
    if text and (history or not answered or (turns[-1].text != text and (reply != "text" or layout.reply))):
        turns.append(Turn("assistant", text))
    elif found and not answered and not reply:
        for loose in loose_text({key: cell for key, cell in cells.items() if key not in (brief, *prompts)}):
            raise TipGuardError(
                f"ends with no reply, and has text under {quoted(loose)} that would not be judged. If that "
                "is the reply, name its column with --reply-column; if not, remove it."
            )
    return _bounded(Transcript(row.line, name, turns, history=history, aside=aside))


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
        silent += max(
            1, sum(turn.role == "assistant" for turn in row.turns[row.history :]) + len(row.aside)
        ) - len(texts)
    if not characters:
        cause = f": {first}" if first else ". It needs assistant messages, or a column of replies."
        raise TipGuardError(f"{path} holds no reply that can be read{cause}")
    return Survey(replies, characters, silent)
