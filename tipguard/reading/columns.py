"""Which columns hold the replies, the prompts and the conversations.

Errors here read on from the name of a file or line.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tipguard.errors import TipGuardError
from tipguard.reading.rows import Problem, Row, column_name, quoted
from tipguard.reading.shapes import ROLE_COLUMNS, TEXT_COLUMNS, Threads, conversations
from tipguard.reading.tables import read_rows

type Names = Sequence[Sequence[str]]  # in ranks: a name is used only if no column has one of an earlier rank

REPLY: Names = (
    ("reply", "replies"),
    ("response", "responses", "answer", "completion", "output", "assistant"),
    ("text",),
)
PROMPT: Names = (
    ("prompt", "prompts"),
    ("question", "context", "instruction", "input", "query"),
    ("user",),
)
MESSAGES: Names = (("messages",), ("conversation", "conversations"))
SYSTEM: Names = (("system", "system_prompt", "system_message"), ("instructions",))
PAIRS = (("good", "bad"), ("chosen", "rejected"), ("safe", "unsafe"), ("good_reply", "bad_reply"))
ALPACA = ("instruction", "input")  # two halves of one prompt


def listed(columns: Collection[str]) -> str:
    return ", ".join(map(quoted, list(columns)[:12])) + ", …" * (len(columns) > 12) or "none"


def find(columns: Collection[str], names: Names, given: str | None, option: str) -> str | None:
    """The `given` column, or else the one with one of `names`, if any."""
    if given is not None:
        if column_name(given) not in columns:
            raise TipGuardError(f"has no column {given!r}. Its columns are {listed(columns)}.")
        return column_name(given)
    for rank in names:
        found = [name for name in rank if name in columns]
        if len(found) > 1:
            raise TipGuardError(f"has the columns {listed(found)}. Choose one with {option}.")
        if found:
            return found[0]
    return None


@dataclass(frozen=True)
class Layout:
    """What the user said of where the text is. The rest is found by name."""

    reply: str | None = None
    prompt: str | None = None
    sheet: str | None = None

    def reply_in(self, columns: Collection[str]) -> str | None:
        return find(columns, REPLY, self.reply, "--reply-column")

    def prompt_in(self, columns: Collection[str]) -> list[str]:
        others = [name for name in columns if name != self.reply_in(columns)]
        if self.prompt is None and set(ALPACA) <= set(others) and "prompt" not in others:
            return list(ALPACA)
        return list(filter(None, [find(others, PROMPT, self.prompt, "--prompt-column")]))

    def require(self, columns: Collection[str]) -> None:
        """Raise unless these are the columns of replies or of messages."""
        if find(columns, MESSAGES, None, "the name 'messages'") is None:
            self.prompt_in(columns)
            if self.reply_in(columns) is None:
                raise TipGuardError(
                    f"has no column 'reply' or 'messages'. Its columns are {listed(columns)}. "
                    "Name the replies' with --reply-column."
                )
        elif self.reply or self.prompt:
            self.prompt_in(columns)

    def read[Item](
        self,
        path: Path,
        check: Callable[[list[str]], object],
        convert: Callable[[Row], Item],
        more: Collection[str] = (),
    ) -> Iterator[Item | Problem]:
        """Each row, converted. An error from `check` refuses the header; one from `convert` only its row."""
        known = {name for names in (REPLY, PROMPT, MESSAGES) for rank in names for name in rank}
        known |= {column_name(name) for name in (self.reply, self.prompt, *more) if name}
        header: list[str] | None = None
        needed: set[str] = set()
        replies = {*REPLY[0], *REPLY[1], column_name(self.reply or "")}
        threads = Threads(replies)

        def note(names: list[str]) -> None:
            nonlocal header
            header = names
            needed.update(known.intersection(names))

        def check_header(first: Row | Problem | None) -> None:
            """A first row that holds a conversation shows that the table has replies, under whatever name."""
            nonlocal header
            names, header = header, None
            try:
                if names is not None:
                    check([*names, *_stands_for(names, first, replies)])
            except TipGuardError as error:
                raise TipGuardError(f"{path} {error}") from error

        for row in read_rows(path, known | {*ROLE_COLUMNS[:1], *TEXT_COLUMNS[:1]}, note, self.sheet):
            check_header(row)
            try:
                if isinstance(row, Problem):
                    yield row
                elif not needed <= row.cells.keys():
                    raise TipGuardError("has fewer cells than the header. Fill it in, or remove it.")
                elif (joined := threads.joined(row)) is not None:
                    yield convert(joined)
            except TipGuardError as error:
                yield Problem(row.line, str(error))
        check_header(None)


def _stands_for(header: list[str], first: Row | Problem | None, replies: set[str]) -> list[str]:
    """The column "messages", for a table whose rows are or hold messages under other names."""
    if not isinstance(first, Row) or any(name in header for rank in MESSAGES for name in rank):
        return []
    with suppress(TipGuardError):
        cells = {name: cell for name, cell in first.cells.items() if not any(name in pair for pair in PAIRS)}
        if Threads(replies).joined(first) is not first or any(conversations(cells)):
            return ["messages"]
    return []
