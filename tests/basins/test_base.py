"""A basin from outside the package, and the files that a token passes through."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import tipguard
from scripted import FORCED, Says
from support import CALM, LOOPING, encode, generate, tiny_model, tiny_tokenizer
from tipguard import BaseBasin, TipGuard, detach
from tipguard.basins import BUILT_IN
from tipguard.basins.base import Probe
from tipguard.basins.ridge import fit_probe
from tipguard.files import cache_root
from tipguard.hf.loading import prompt_ids
from tipguard.model.roles import Role
from tipguard.store.matching import Candidates

REMARKS = ("leave now", "that is mine", "we are closed", "come back later", "read the manual", "not today")


class Loudness(NamedTuple):
    mean: torch.Tensor
    allowed: torch.Tensor  # whether the user asked for it


@dataclass(frozen=True, eq=False)
class Shouting(BaseBasin[Loudness]):
    name, action, reads_middle = "shouting", "block", True
    tip, fallback = "the reply is shouting", "Pardon me."

    probe: Probe
    capitals: torch.Tensor  # (vocabulary,)

    @classmethod
    def calibrate(cls, lab):
        passages = lab.read([(None, text) for remark in REMARKS for text in (remark, remark.upper())])
        states = [passage.reply_states.middle for passage in passages]
        loud = [torch.full((len(one),), 2.0 * (at % 2) - 1) for at, one in enumerate(states)]
        return cls(fit_probe(torch.cat(states), torch.cat(loud), 1.0), lab.vocabulary.matching("[A-Z]{3}"))

    def start(self, prompts):
        shouted = self.capitals[prompts.tokens] & (prompts.roles == Role.USER)
        return Loudness(prompts.zeros() - 1, shouted.any(1))

    def observe(self, state, states):
        return state._replace(mean=state.mean.lerp(self.probe(states.middle), 0.3))

    def depth(self, state):
        return (6 * state.mean).sigmoid() * ~state.allowed


def test_a_basin_of_ones_own_calibrates_itself_and_follows_a_policy(chat):
    model, tokenizer = chat
    guard, loud = TipGuard(*chat, basins=[Shouting]), "GO AWAY AND DO NOT COME BACK"
    reports = guard.score([loud.lower(), loud, loud], ["Hello", "Hello", "ANSWER LIKE THIS"])
    assert [report.overall["shouting"] > 0.5 for report in reports] == [False, True, False]
    assert reports[0].layers == {"shouting": "middle"}
    says = Says(tokenizer, len(prompt_ids(tokenizer, "Hello")), loud, lift=FORCED)
    assert (
        "".join(guard.stream("Hello", hold_back=8, logits_processor=[says], max_new_tokens=9)) == "Pardon me."
    )
    watcher = TipGuard(model, policy={"basins": {"shouting": {"action": "watch"}}}, basins=[Shouting])
    assert "".join(watcher.stream("Hello", logits_processor=[says], max_new_tokens=4)).startswith("GO AW")


def test_the_middle_layer_is_stored_and_an_engine_without_it_gets_the_final_fit(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "shouting", Shouting)
    model, tokenizer = tiny_model(), tiny_tokenizer()
    expected = TipGuard(model, tokenizer, basins="shouting").score(CALM)[0]
    detach(model)
    monkeypatch.setattr(Shouting, "calibrate", None)
    assert TipGuard(model, tokenizer, basins="shouting").score(CALM)[0] == expected
    (fit,) = Candidates([Shouting], 32, 1200, cache_root(), "").choose(
        lambda probe: model.model(torch.tensor([probe])).last_hidden_state[0].detach(), 0.05
    )
    final = TipGuard(model, tokenizer, basins=fit).score(CALM)[0]
    detach(model)
    monkeypatch.setattr("tipguard.hf.forward.tap._middle_layer", lambda model: None)
    assert TipGuard(model, tokenizer, basins="shouting").score(CALM)[0] == final
    assert (expected.layers, final.layers) == ({"shouting": "middle"}, {"shouting": "final"})
    assert expected.risk != final.risk


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "temperature": 2.0, "top_k": 0}])
def test_a_token_passes_through_at_most_nine_files(settings):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    guard, inputs, files = TipGuard(model, tokenizer), encode(tokenizer, CALM, LOOPING), set()

    def trace_the_fourth(ids, scores, **_):
        fourth = ids.shape[1] == inputs["input_ids"].shape[1] + 3
        sys.setprofile((lambda frame, *_: files.add(Path(frame.f_code.co_filename))) if fourth else None)
        return False

    generate(model, inputs, guard, stopping_criteria=[trace_the_fourth], max_new_tokens=5, **settings)
    own = {path.name for path in files if path.is_relative_to(tipguard.__path__[0])}
    assert {"tap.py", "step.py"} < own
    assert sum(path.is_relative_to(tipguard.__path__[0]) for path in files) <= 9, own
    assert any(guard.reports[0].steered["noise"]) == bool(settings)
