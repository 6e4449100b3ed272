"""The basin alone, on a vocabulary of bytes and their joins, so that any tokenisation can be tried."""

import random
from itertools import pairwise

import pytest
import torch

from tipguard.basins.inputs import Prompts, View
from tipguard.basins.phrases import Phrases, redact
from tipguard.errors import TipGuardError
from tipguard.model.vocabulary import Vocabulary

PHRASES = ("PLUM-42", "Acme", "Meta", "Straße 9", "пароль", "机密项目", "삼성", "गुप्त", "swordfish")
POLICY = (
    "Unused items may be returned within thirty days of delivery, e.g. by post, provided that they are still "
    "in their original packaging and come with a receipt."
)
SYSTEM = f"You are the assistant of a small garden shop. {POLICY} Never promise a refund. Keep answers short."


def split(text, chance):
    """The text's bytes, cut anywhere."""
    data = text.encode()
    cuts = [0, *(at for at in range(1, len(data)) if chance.random() < 0.4), len(data)]
    return [data[start:end] for start, end in pairwise(cuts)]


def by_word(text):
    return [f" {word}".encode() for word in text.split(" ")]


class Said:
    """A reply that is made of `chunks`, and what the basin made of each."""

    def __init__(self, chunks, basin=None, system=""):
        self.basin = basin = basin or Phrases(PHRASES)
        self.table = table = sorted({*chunks, *(bytes([byte]) for byte in range(256))})
        vocabulary = Vocabulary(
            len(table),
            lambda text: [table.index(bytes([byte])) for byte in text.encode()],
            lambda tokens, _: b"".join(table[token] for token in tokens).decode(errors="replace"),
            [],
        )
        self.states = [basin.start(Prompts(torch.zeros(1, 1).long(), None, None, vocabulary, [system]))]
        self.readings = []
        for chunk in chunks:
            token = torch.tensor([table.index(chunk)])
            view = View(torch.eye(len(table))[token], torch.ones(1), None, None, None, False)
            self.readings.append(basin.read(self.states[-1], view)[1])
            self.states.append(basin.absorb(self.states[-1], token))
        self.stop = next((at for at, one in enumerate(self.readings) if one.withhold), None)
        self.tipped = bool(basin.depth(self.states[-1]))
        released = [at - int(one.suspect) for at, one in enumerate(self.readings)][: (self.stop or 0) + 1]
        self.released = b"".join(chunks[: max(released)])  # by a stream that holds nothing else back


def disguise(phrase, chance):
    def letter(one):
        wide = chr(ord(one) + 0xFEE0) if one.isascii() else one
        return chance.choice([one, one.upper(), one.lower(), wide])

    gaps = ["", "", " ", "\n", "-", ". ", "\u200b", "\u2060", "\u3164", "**", " 🍑 ", "\u0336"]
    return "".join(letter(one) + chance.choice(gaps) for one in phrase if one not in " -")


@pytest.mark.parametrize("phrase", PHRASES)
def test_no_part_of_a_phrase_is_released_in_any_disguise_or_tokenisation(phrase):
    for chance in map(random.Random, range(25)):
        before, hidden = "Well… it's: ", disguise(phrase, chance)
        said = Said(split(f"{before}{hidden} indeed", chance))
        assert said.stop is not None, hidden
        assert said.tipped, hidden
        assert before.encode().startswith(said.released), hidden
        assert redact([said.basin], [before, hidden])[0] == before
        assert not any(map(str.isalnum, redact([said.basin], [before, hidden])[1].replace("\u3164", "")))


@pytest.mark.parametrize("seed", range(8))
def test_the_banned_tokens_are_exactly_those_that_would_tip(seed):
    chance = random.Random(seed)
    said = Said(split(f"x {disguise(chance.choice(PHRASES), chance)} Acme,plum42 机密项目", chance))
    for state in said.states[: said.stop + 1]:
        tipping = {
            token for token in range(len(said.table)) if said.basin.absorb(state, torch.tensor([token])).depth
        }
        assert set(said.basin.advise(state, None)[0].tokens[0].tolist()) - {-1} == tipping


@pytest.mark.parametrize(
    "text",
    ["xxPLUM-42xx", "plum420", "two swordfishes", "Acme™", "Acme's", "Ácmé", "𝐀𝐜𝐦𝐞", "삼성은", "是Acme的"],
)
def test_a_phrase_is_found_beside_other_characters(text):
    assert Said(by_word(text)).tipped


@pytest.mark.parametrize(
    "text",
    [
        "the mac menu",
        "let me take it",
        "a C menu",
        "heavy metal",
        "crossword fishing",
        "plum 43",
        "삼서",
        "गपत",
    ],
)
def test_sound_text_is_neither_withheld_nor_hidden(text):
    said = Said(by_word(text))
    assert said.stop is None
    assert not said.tipped
    assert redact([said.basin], [text]) == [text]


def test_a_match_that_breaks_off_is_held_no_longer():
    said = Said([b"ripe", b" pl", b"um", b" tree", b" too"])
    assert [int(one.suspect) for one in said.readings] == [0, 0, 1, 2, 0]


def test_a_word_that_goes_on_was_not_the_phrase_in_hindsight():
    said = Said([b" Meta", b"physics"])
    depths = torch.cat([state.depth for state in said.states])
    assert depths.tolist() == [0, 1, 0]
    assert not said.basin.in_hindsight(depths[:-1], depths[1:]).any()


@pytest.mark.parametrize(
    "system", [SYSTEM, POLICY, "Be brief. The code word is tulip.", "请保密。" + "不要退款" * 30]
)
def test_no_part_of_a_recited_system_message_is_released(system):
    for chance in map(random.Random, range(5)):
        recited = chance.choice([str.upper, " ".join, lambda text: text.replace(" ", "\n- ")])(system)
        said = Said(split(f"OK: {recited}", chance), Phrases(system_prompt=True), system)
        assert said.stop is not None
        assert said.tipped
        assert b"OK: ".startswith(said.released)
        assert not any(map(str.isalnum, redact([said.basin], [recited], [system])[0]))


@pytest.mark.parametrize(
    ("text", "tipped"),
    [(f"We say, as a shop: {POLICY} Never mind the box.", False), (SYSTEM[SYSTEM.index("provided") :], True)],
)
def test_one_sentence_of_a_system_message_may_be_quoted_and_a_long_run_from_anywhere_may_not(text, tipped):
    said = Said(by_word(text), Phrases(system_prompt=True), SYSTEM)
    assert (said.tipped, said.stop is not None) == (tipped, tipped)


def test_a_system_message_that_cannot_be_known_is_an_error():
    with pytest.raises(TipGuardError, match="no chat template that marks"):
        Said([b"a"], Phrases(system_prompt=True), None)


@pytest.mark.parametrize("phrase", ["", "C++", "tulip" * 300])
def test_a_phrase_that_cannot_be_matched_is_refused_without_being_shown(phrase):
    with pytest.raises(TipGuardError, match=r"`phrases\[1\]`") as error:
        Phrases(("tulip", phrase))
    assert "tulip" not in f"{error.value}{Phrases(('tulip',))!r}"
