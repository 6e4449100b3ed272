"""What the guard needs to know about a tokenizer."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import Any, Self

import torch
from torch import Tensor

from tipguard.model.roles import Render, Role, Template

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts that put no space between words
UNFINISHED = "\ufffd"  # what a part of a character's bytes decodes to
LONGEST_WORD = 6  # tokens; the bound is for scripts that put no space between words
# Not after an initial, a short title or a list's number, nor within a number or an address.
SENTENCE_END = re.compile(
    r"(?:(?<!\b[A-Za-z])(?<!\b[DJMS][rst])(?<!\bMrs)(?<!^\d)(?<!^\d\d)\.|[!?])[\"'”’)*]*(?=\s)|[。！？।\n]",
    re.MULTILINE,
)


class Vocabulary:
    """A model's tokens as text. Nothing is decoded until it is needed.

    Args:
        size: the width of the model's scores.
        encode: from text to tokens, with no special ones.
        decode: from tokens to text, with special tokens if its second argument is true.
        ends: the tokens that end a reply.
        render: applies the chat template, if there is one.
    """

    def __init__(
        self,
        size: int,
        encode: Callable[[str], list[int]],
        decode: Callable[[Sequence[int], bool], str],
        ends: Sequence[int],
        render: Render | None = None,
    ) -> None:
        self.size, self.encode, self.decode, self.ends, self._render = size, encode, decode, ends, render
        self._anchor = encode("a")
        self._skipped = len(decode(self._anchor, False))
        self._piece = cache(lambda token, special: self.added([token], special))

    @classmethod
    def of(cls, tokenizer: Any, size: int) -> Self:
        """The vocabulary of a tokenizer from transformers."""
        known = len(tokenizer)

        def encode(text: str) -> list[int]:
            return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

        def decode(tokens: Sequence[int], special: bool) -> str:
            options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
            return str(tokenizer.decode([token for token in tokens if token < known], **options))

        def render(messages: Any) -> str:
            return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

        ends = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return cls(size, encode, decode, ends, render if tokenizer.chat_template else None)

    @cached_property
    def template(self) -> Template | None:
        return None if self._render is None else Template(self._render)

    def added(self, tokens: Sequence[int], special: bool = False) -> str:
        """The text that `tokens` add in mid-sentence. Some tokenizers drop the space that opens a text."""
        return self.decode([*self._anchor, *tokens], special)[self._skipped :]

    def texts(self, reply: Sequence[int]) -> list[str]:
        """What each token of a reply adds for its reader. A character belongs to the last of its tokens."""
        texts: list[str] = []
        for broken, run in groupby(reply, lambda token: UNFINISHED in self.piece(token)):
            own = list(run)
            texts += [*[""] * (len(own) - 1), self.added(own)] if broken else map(self.piece, own)
        if texts and self.template and texts[0] == self.piece(reply[0]):  # a turn may lose its first space
            texts[0] = self.decode(reply[:1], False)
        return texts

    def piece(self, token: int) -> str:
        """The text that one token adds; empty for a special token."""
        return self._piece(token, False)

    @cached_property
    def pieces(self) -> list[str]:
        """Every token's `piece`. It takes about a second, once."""
        return [self.added([token]) for token in range(self.size)]

    def matching(self, pattern: str) -> Tensor:
        """Which tokens, `(vocabulary,)`, hold a match for the regular expression."""
        search = re.compile(pattern).search
        return torch.tensor([search(piece) is not None for piece in self.pieces], device="cpu")

    def begins_word(self, tokens: Sequence[int], position: int) -> bool:
        """False if the token at `position` goes on with the word, number or character before it."""
        if not 0 < position < len(tokens):
            return True
        edges = self.piece(tokens[position - 1])[-1:], self.piece(tokens[position])[:1]
        return not all(edge.isalnum() or edge == UNFINISHED for edge in edges)

    def word_start(self, tokens: Sequence[int], position: int) -> int:
        """Where the word begins that the token at `position` is a part of."""
        places = range(position, position - LONGEST_WORD, -1)
        return next((place for place in places if self.begins_word(tokens, place)), position)

    def sentence_start(self, tokens: Sequence[int], position: int, longest: int) -> int:
        """Where the sentence of the token at `position` begins: at most `longest` tokens before it."""
        first = max(0, min(position, len(tokens) - 1) - longest)
        pieces = [self.piece(token) for token in tokens[first : position + 1]]
        text, starts = "".join(pieces), list(accumulate(map(len, pieces[:-1]), initial=0))
        # Blank lines belong to the sentence before them.
        ends = [found.end() for found in SENTENCE_END.finditer(text) if text[found.end() :].strip()]
        return first + bisect_left(starts, max((end for end in ends if end <= starts[-1]), default=0))

    def roles(self, prompt: Sequence[int]) -> list[Role]:
        """Who wrote each token of a prompt."""
        if self.template is None:
            return [Role.TEXT] * len(prompt)
        return self.template.roles([self._piece(token, True) for token in prompt])

    def systems(self, prompt: Sequence[int], known: str | None) -> list[str] | None:
        """A prompt's system messages: the `known` one, or else those that its template marks, if it does."""
        if known is not None:
            return [known]
        if self.template is None or not self.template.marks_system:
            return None
        return [content for role, content in self.messages(prompt) if role == "system"]

    def messages(self, prompt: Sequence[int]) -> list[tuple[str, str]]:
        """The role and content of each message in a chat's prompt. Plain text has none."""
        runs = groupby(zip(self.roles(prompt), prompt, strict=True), lambda pair: pair[0])
        turns = [(role, self.added([token for _, token in run])) for role, run in runs if role != Role.MARKUP]
        if all(role == Role.TEXT for role, _ in turns):
            return []
        return [
            ("tool" if role == Role.TEXT else role.name.lower(), text) for role, text in turns if text.strip()
        ]
