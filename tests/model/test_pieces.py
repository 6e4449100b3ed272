"""Turning tokens into text, against decoding the whole reply at once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support import tiny_tokenizer
from tipguard.model.pieces import LONGEST_RUN, Pieces
from tipguard.model.vocabulary import Vocabulary


def with_byte_fallback():
    """Like SentencePiece, it drops an opening space, and spells the unknown in bytes."""
    names = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(
        models.BPE({name: at for at, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core)


TOKENIZERS = {"bytes": tiny_tokenizer(), "fallback": with_byte_fallback()}
TEXTS = st.text("ab é日😀\n", min_size=1, max_size=12)


@settings(max_examples=40)
@given(
    st.sampled_from(list(TOKENIZERS)),
    TEXTS,
    st.lists(TEXTS.map(lambda text: text[:3]), max_size=2),
    st.data(),
)
def test_pieces_join_to_the_text_up_to_a_stop(kind, text, stops, data):
    tokenizer = TOKENIZERS[kind]
    tokens, pieces = tokenizer.encode(text), Pieces(Vocabulary.of(tokenizer, 1200), False, stops)
    for token in tokens:
        pieces.add(token)
    kept, pieces_sent = data.draw(st.integers(0, len(tokens))), []
    pieces.cut(0 if stops else kept)
    for token in tokens[len(pieces) :]:
        pieces.add(token)
        if pieces.cut_at_stop():
            break
        pieces_sent = pieces.texts[: pieces.settled()]
    expected, joined = tokenizer.decode(tokens), "".join(pieces.texts)
    assert joined.startswith("".join(pieces_sent)) and not any(stop in joined for stop in stops)
    assert joined == expected or any(expected.startswith(joined + stop) for stop in stops)


@pytest.mark.parametrize(("continues", "text"), [(True, " a a"), (False, "a a")])
def test_an_opening_space_is_kept_only_after_plain_text(continues, text):
    pieces = Pieces(Vocabulary.of(TOKENIZERS["fallback"], 1200), continues, ())
    for token in TOKENIZERS["fallback"].encode("a a"):
        pieces.add(token)
    assert "".join(pieces.texts) == text


def test_bytes_that_make_no_character_cost_no_more_as_they_pile_up(monkeypatch):
    tokenizer, sizes = TOKENIZERS["bytes"], []
    pieces, stray = Pieces(Vocabulary.of(tokenizer, 1200), True, ()), tokenizer.encode("é")[-1]
    decode = pieces._vocabulary.decode
    monkeypatch.setattr(
        pieces._vocabulary, "decode", lambda *given: sizes.append(len(given[0])) or decode(*given)
    )
    for _ in range(300):
        pieces.add(stray)
    pieces.finish()
    assert "".join(pieces.texts) == tokenizer.decode([stray] * 300)
    assert max(sizes) <= LONGEST_RUN + 1
