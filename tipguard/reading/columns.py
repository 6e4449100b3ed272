"""Which columns hold the replies, the prompts and the conversations.

Errors here read on from the name of a file or line.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tipguard.errors import TipGuardError
from tipguard.reading.rows import Problem, Row, column_name, quoted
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

    def columns(self, columns: Collection[str]) -> tuple[str | None, str | None, str | None]:
        """Those of the reply, the prompt and the messages."""
        messages = find(columns, MESSAGES, None, "the name 'messages'")
        reply = find(columns, REPLY, self.reply, "--reply-column")
        # A column called "conversation" may hold no more than its number.
        if messages != "messages" and reply is not None and (reply != "text" or self.reply):
            messages = None
        if messages is not None and self.prompt is None:
            return None if reply == "text" and not self.reply else reply, None, messages
        others = [name for name in columns if name != reply]
        return reply, find(others, PROMPT, self.prompt, "--prompt-column"), None

    def require(self, columns: Collection[str]) -> tuple[str | None, str | None, str | None]:
        """As `columns`, where there must be a reply or messages."""
        reply, prompt, messages = self.columns(columns)
        if reply is None and messages is None:
            raise TipGuardError(
                f"has no column 'reply' or 'messages'. Its columns are {listed(columns)}. "
                "Name the replies' with --reply-column."
            )
        return reply, prompt, messages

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
        needed: set[str] = set()

        def checked(header: list[str]) -> None:
            needed.update(known.intersection(header))
            try:
                check(header)
            except TipGuardError as error:
                raise TipGuardError(f"{path} {error}") from error

        for row in read_rows(path, known, checked, self.sheet):
            try:
                if isinstance(row, Row) and not needed <= row.cells.keys():
                    raise TipGuardError("has fewer cells than the header. Fill it in, or remove it.")
                yield row if isinstance(row, Problem) else convert(row)
            except TipGuardError as error:
                yield Problem(row.line, str(error))
