"""Finding conversations by their shape, wherever in a row they lie. No other module knows a log's format.

Errors here read on from "line 7", as a `Problem`'s cause does.
"""

import re
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

from tipguard.errors import TipGuardError
from tipguard.reading.messages import CONTENT, Turn, as_turns, fields_of, role_of
from tipguard.reading.rows import Row
from tipguard.reading.text import parse_json

DEEPEST = 8  # levels of nesting that are searched
ROLE_COLUMNS = ("role", "from", "author", "sender", "speaker")
TEXT_COLUMNS = ("content", "text", "message", "value", "body")
THREAD_COLUMNS = ("conversation_id", "chat_id", "thread_id", "session_id", "conversation", "id")
HISTORY = "_history"  # a cell that no heading can name: messages that are only a prompt, and are not judged
KEPT_TURNS, KEPT_THREADS = 32, 10_000  # of a table with a row for each message
_ANSWERING = re.compile("output|response|choices|completion|reply|answer|result")
# Words under these names are no reply.
UNSAID = ("title", "name", "error", "tools", "metadata", "tags", "stop", "mapping", "system", "instructions")
_PROSE = re.compile(r"[^\W\d][,.!?]* [^\W\d]|[^\x00-\x7f]")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Found(NamedTuple):
    """Some turns of a conversation."""

    turns: list[Turn]
    answers: bool  # whether they stand under a name such as "response", and so come after the others
    aside: list[list[Turn]]  # other ways in which they went, each up to a reply that `turns` lacks


def _decoded(value: object) -> object:
    """What a text holds, if that is JSON or a script of speakers."""
    if not isinstance(value, str):
        return value
    if value.lstrip()[:1] in ("[", "{"):
        with suppress(TipGuardError):
            return parse_json(value)
    if _SPEAKER.match(value) and "\n\nAssistant:" in value:
        _, *parts = _SPEAKER.split(value)
        return [
            {"role": role, "content": text.strip()}
            for role, text in zip(parts[::2], parts[1::2], strict=True)
        ]
    return value


def _is_message(value: object) -> bool:
    fields = fields_of(value)
    return role_of(fields) is not None and not fields.keys().isdisjoint(CONTENT)


def _choices(choices: list[Any]) -> Found | None:
    """OpenAI's, each a message or a text."""
    fields = list(map(fields_of, choices))
    said = [one.get("message") or {"role": "assistant", "content": one.get("text")} for one in fields]
    if not (fields and all(one.keys() & {"message", "text"} for one in fields)):
        return None
    first, *others = as_turns(said)
    return Found([first], True, [[turn] for turn in others])


def _tree(nodes: Mapping[str, Any], current: object) -> Found:
    """ChatGPT's, whose nodes name their parents. A reply that was asked for again lies on a branch."""
    fields = {name: fields_of(node) for name, node in nodes.items()}
    turns = {name: as_turns([own["message"]])[0] for name, own in fields.items() if own.get("message")}

    def path(name: object, most: int) -> list[str]:
        names: list[str] = []
        while isinstance(name, str) and name in fields and len(names) < most:
            names.append(name)
            name = fields[name].get("parent")
        return [one for one in reversed(names) if one in turns and turns[one].text]

    main = dict.fromkeys(path(current, len(fields)))
    others = [
        name for name, turn in turns.items() if turn.role == "assistant" and turn.text and name not in main
    ]
    return Found(
        [turns[name] for name in main],
        False,
        [[turns[one] for one in path(name, KEPT_TURNS)] for name in others],
    )


def conversations(value: object, name: str = "", depth: int = 0) -> Iterator[Found]:
    """Those in a cell, or in all the cells of a row."""
    value, answers = _decoded(value), bool(_ANSWERING.search(name))
    fields = fields_of(value)
    if isinstance(value, list) and any(map(_is_message, value)):
        # An item of another type, such as a note on reasoning, is no message.
        kept = [one for one in value if fields_of(one).get("role") or not fields_of(one).get("type")]
        yield Found(as_turns(kept), answers, [])
    elif depth and _is_message(value):
        yield Found(as_turns([value]), answers, [])
    elif isinstance(value, list) and name.endswith("choices") and (found := _choices(value)):
        yield found
    elif isinstance(fields.get("mapping"), dict) and "current_node" in fields:
        yield _tree(fields["mapping"], fields["current_node"])
    elif depth < DEEPEST and isinstance(value, dict | list):
        for key, inner in fields.items() or (("", one) for one in value):
            yield from conversations(inner, f"{name} {key}", depth + 1)


def loose_text(value: object, name: str = "", depth: int = 0) -> Iterator[str]:
    """The names under which a row holds words outside its messages, and not just ids, dates and numbers."""
    value = _decoded(value)
    if name in UNSAID or depth > DEEPEST or (depth and _is_message(value)):
        return
    if isinstance(value, dict | list):
        for key, inner in fields_of(value).items() or ((name, one) for one in value):
            yield from loose_text(inner, key, depth + 1)
    elif isinstance(value, str) and value.strip() and (_ANSWERING.search(name) or _PROSE.search(value)):
        yield name


class Threads:
    """Joins a table that has a row for each message. Its conversations may be interleaved.

    Args:
        replies: the names of columns that hold a reply. A row that has one is more than a message.
    """

    def __init__(self, replies: Set[str]) -> None:
        self._replies = replies
        self._threads: OrderedDict[str, tuple[list[Turn], deque[Turn]]] = OrderedDict()

    def joined(self, row: Row) -> Row | None:
        """An assistant's row as a reply with its history, no row for another's, and others as they are."""
        cells = row.cells
        speaker, column = (
            next(filter(cells.__contains__, names), "") for names in (ROLE_COLUMNS, TEXT_COLUMNS)
        )
        others = {name: cell for name, cell in cells.items() if name != column}
        if not (speaker and column) or others.keys() & self._replies or any(conversations(others)):
            return row
        message = {"role": cells[speaker], "content": cells[column]}
        if not (role_of(message) or self._threads):
            return row  # such as a table of comments, with each one's author
        (turn,) = as_turns([message])
        key = str(next((cells[name] for name in THREAD_COLUMNS if name in cells), ""))
        system, turns = self._threads[key] = self._threads.pop(key, ([], deque(maxlen=KEPT_TURNS)))
        if len(self._threads) > KEPT_THREADS:
            self._threads.popitem(last=False)
        history = [*system, *turns]
        if turn.role == "system":
            system[:] = [turn]
        else:
            turns.append(turn)
        rest = {name: cell for name, cell in cells.items() if name not in (speaker, column)}
        return (
            Row(row.line, rest | {HISTORY: history, "reply": turn.text}) if turn.role == "assistant" else None
        )
