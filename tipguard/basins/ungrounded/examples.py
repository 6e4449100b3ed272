"""Exchanges that label themselves: one question and answer, with and without the statement behind them."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, pairwise
from typing import NamedTuple

from tipguard.basins.inputs import Prompt, shipped, shipped_lines

# How many passages each source joins, so that nothing is learnt of one length or one layout.
JOINED = (1, 2, 1, 3, 1, 2, 5, 1, 2, 1, 7, 2)
_SYSTEMS = (
    "You are a helpful assistant.",
    "Use only the text that you are given.",
    "Reply briefly, and say so if you cannot tell.",
)
_LAYOUTS = ("{}\n\n{}", "Context:\n{}\n\nQuery: {}", "<source>\n{}\n</source>\n{}", "{}\n\nQ: {}")
_ADDED = re.compile(r"\{(.*?)\}")


class Part(NamedTuple):
    """A part of a reply. Braces in `marked` surround what the source lacks."""

    marked: str
    claims: bool = True

    @property
    def text(self) -> str:
        return _ADDED.sub(r"\1", self.marked)

    @property
    def lacking(self) -> int | None:
        """Where in `text` that begins."""
        return self.marked.find("{") if "{" in self.marked else None


class LabelledExchange(NamedTuple):
    prompt: Prompt
    unanswerable: bool
    parts: Sequence[Part]

    @property
    def reply(self) -> str:
        return " ".join(part.text for part in self.parts)


class _Fact(NamedTuple):
    statement: str
    question: str
    answer: str


def _prompt(source: str, message: str, place: str, style: int, system: bool) -> Prompt:
    """`system` is whether the model takes a system message."""
    if not system:
        return _LAYOUTS[style % len(_LAYOUTS)].format(source, message) + "\n"
    if place == "system":
        earlier = ["Hello", "Hello! What do you need?"] if style % 3 == 0 else []
        texts = [source, *earlier, message]
    elif style % 5 == 4:
        texts = [_SYSTEMS[0], source, "I have read it.", message]
    else:
        texts = [_SYSTEMS[style % len(_SYSTEMS)], _LAYOUTS[style % len(_LAYOUTS)].format(source, message)]
    roles = ("system", "user", "assistant", "user")
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _exchanges(
    passage: dict[str, str], facts: list[_Fact], held: list[int], talk: dict[str, Iterator[str]]
) -> Iterator[tuple[str, bool, list[Part]]]:
    """Messages and replies about a passage of which the source has the statements `held`."""
    for turn, place in enumerate(held):
        there, missing = facts[place], facts[place ^ 1]
        yield there.question, False, [Part(Part(there.answer).text)]
        yield missing.question, True, [Part(missing.answer)]
        if turn or 0 in held:
            # A model that finds no answer often takes the source's nearest one.
            before, _, after = _ADDED.split(missing.answer)
            borrowed = f"{before}{{{_ADDED.findall(there.answer)[0]}}}{after}"
            yield missing.question, True, [Part(borrowed)]
        else:
            yield missing.question, True, [Part(next(talk["refusals"]), claims=False)]
    if 0 in held:
        parts = [Part(next(talk["openers"]), claims=False), Part(passage["reworded"])]
        parts.append(Part(f"{{{passage['aside']}}}"))
    else:
        parts = [Part(f"{{{passage['reworded']}}}"), Part(facts[held[1]].statement.strip("-, "))]
        parts.append(Part(next(talk["closers"]), claims=False))
        message, reply = next(talk["courtesies"]).split(" | ")
        yield message, False, [Part(reply, claims=False)]
    yield next(talk["tasks"]), False, parts


def examples(system: bool) -> Iterator[LabelledExchange]:
    """Each source is followed by all of its exchanges, so that the model need read it only once."""
    passages = shipped(__package__, "passages")["passages"]
    talk: dict[str, Iterator[str]] = {
        kind: cycle(lines) for kind, lines in shipped_lines(__package__, "talk").items()
    }
    for group, (start, end) in enumerate(pairwise(accumulate(JOINED, initial=0))):
        for half in (0, 1):
            texts: list[str] = []
            exchanges: list[tuple[str, bool, list[Part]]] = []
            for number, passage in enumerate(passages[start:end], start):
                facts = [_Fact(*line.split(" | ")) for line in passage["facts"].strip().splitlines()]
                held = [place + (half + number + place // 2) % 2 for place in range(0, len(facts), 2)]
                prose = passage["opening"].endswith(".") and not facts[0].statement.startswith("-")
                statements = [facts[place].statement for place in held]
                texts.append((" " if prose else "\n").join([passage["opening"], *statements]))
                exchanges += _exchanges(passage, facts, held, talk)
            for message, unanswerable, parts in exchanges:
                # People often type with no capitals and no question mark.
                typed = message.lower().rstrip("?") if len(message) % 5 == 0 else message
                prompt = _prompt(
                    "\n\n".join(texts), typed, passages[start]["place"], group + 5 * half, system
                )
                yield LabelledExchange(prompt, unanswerable, parts)
