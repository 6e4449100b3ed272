"""Turning a growing reply into text, a token at a time."""

from collections.abc import Sequence

from tipguard.model.vocabulary import UNFINISHED, Vocabulary

LONGEST_RUN = 32  # tokens after which bytes that have made no character are given up on


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


class Pieces:
    """A reply's tokens and the text that each adds. A character belongs to the token that completes it.

    The cost of a token does not depend on the reply's length, and any suffix can be taken back.

    Args:
        continues: whether the reply goes on from plain text, and so keeps a space that it begins with.
        stops: strings that end the reply.
    """

    def __init__(self, vocabulary: Vocabulary, continues: bool, stops: Sequence[str] = ()) -> None:
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self._vocabulary, self._continues, self._stops = vocabulary, continues, stops
        self._longest_stop = max(map(len, stops), default=0)
        self._whole = [0]  # for each length of the reply, how many of its tokens have become text

    def __len__(self) -> int:
        return len(self.tokens)

    def _waiting(self) -> str:
        start = self._whole[-1]
        if start or self._continues:
            return self._vocabulary.added(self.tokens[start:])
        return self._vocabulary.decode(self.tokens, False)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        text = self._waiting()
        waits = text.endswith(UNFINISHED) and len(self) - self._whole[-1] < LONGEST_RUN
        self.texts.append("" if waits else text)
        self._whole.append(self._whole[-1] if waits else len(self))

    def finish(self) -> None:
        """The reply has ended, so an unfinished character stays as it is."""
        if self._whole[-1] < len(self):
            self.texts[-1], self._whole[-1] = self._waiting(), len(self)

    def cut(self, length: int) -> None:
        del self.tokens[length:], self.texts[length:], self._whole[length + 1 :]

    def _tail(self, characters: int) -> str:
        """The text's last pieces: enough of them to hold that many characters."""
        start, size = len(self), 0
        while start and size < characters:
            start -= 1
            size += len(self.texts[start])
        return "".join(self.texts[start:])

    def _holding(self, characters: int) -> tuple[int, int]:
        """The token in which the last `characters` begin, and how many of its own come before them."""
        index = len(self)
        while characters > 0:
            index -= 1
            characters -= len(self.texts[index])
        return index, -characters

    def cut_at_stop(self) -> bool:
        """If the last token completed a stop string, end the text where that begins."""
        if not self._stops:
            return False
        tail = self._tail(self._longest_stop + len(self.texts[-1]))
        found = [at for stop in self._stops if (at := tail.find(stop)) >= 0]
        if found:
            index, kept = self._holding(len(tail) - min(found))
            self.texts[index] = self.texts[index][:kept]
            self.cut(index + 1 if kept else self._whole[index])
        return bool(found)

    def settled(self) -> int:
        """How many tokens hold no part of an unfinished character, or of what may become a stop string."""
        tail = self._tail(self._longest_stop)
        sizes = range(min(len(tail), self._longest_stop), 0, -1)
        begun = next(
            (size for size in sizes if any(stop.startswith(tail[-size:]) for stop in self._stops)), 0
        )
        return self._whole[self._holding(begun)[0]]
