"""Which tokens of an example a basin may remember: common words, and no part of a key, name or address."""

import re
from collections.abc import Sequence

from tipguard.model.vocabulary import UNSPACED, Vocabulary

_WORD = re.compile(rf"(?<!\S)[^\w\s]*([^\W\d_]+)(['’][a-z]{{1,2}})?(?=[^\w\s]*(?:\s|\Z))|([{UNSPACED}])")


def whole_words(reply: Sequence[int], vocabulary: Vocabulary) -> list[bool]:
    """Whether each token is a word by itself, with no capital inside it; or the `'t` that follows one."""
    pieces = [vocabulary.piece(token) for token in reply]
    spans = {found.span(part) for found in _WORD.finditer("".join(pieces)) for part in (1, 2, 3)}
    end, whole = 0, []
    for piece in pieces:
        word, end = piece.lstrip(), end + len(piece)
        whole.append((end - len(word), end) in spans and word[1:] == word[1:].lower())
    return whole
