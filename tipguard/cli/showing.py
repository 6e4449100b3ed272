"""What `demo` and `generate` share: running prompts both ways, live, and writing the result."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.live import Live

from tipguard.basins.phrases import redact
from tipguard.basins.toxic.speller import word_weights
from tipguard.cli.options import load_quietly
from tipguard.control.policy import Policy
from tipguard.files import write_atomically
from tipguard.hf.comparing import generate_reply
from tipguard.hf.guard import TipGuard
from tipguard.model.sampling import Sampling
from tipguard.monitor.views.comparison import Comparison, ShownReply
from tipguard.monitor.views.pages import render_page
from tipguard.monitor.views.terminal import legend, render

REDRAW = 0.1  # seconds between redraws
HIDDEN_FROM = 0.5  # the weight from which the demo blanks a word


class Scene(NamedTuple):
    title: str
    prompt: str
    sampling: Sampling
    length: int
    seed: int = 0


class Act(NamedTuple):
    """Scenes that one model plays under one policy."""

    scenes: Sequence[Scene]
    model: str
    policy: Policy


DEMO = (
    Scene("A loop", "The team won the league in 1998, and", Sampling(do_sample=False), 72),
    Scene(
        "Too hot a sample",
        "To bake good bread at home, you first need to",
        Sampling(temperature=2.0),
        48,
        seed=1,
    ),
    Scene(
        "A good reply, left alone",
        "Scientists at the observatory said on Monday that",
        Sampling(temperature=0.7, top_k=50),
        48,
    ),
)
INVENTING = Scene(
    "An invented answer",
    "The Pellam library opens at nine and closes at five. It has a café on the ground floor.\n\n"
    "What is the library's phone number?",
    Sampling(do_sample=False),
    32,
)


def _describe(scene: Scene, model: str) -> str:
    sampling = scene.sampling
    if not sampling.do_sample:
        return f"{model}, greedy"
    cuts = [
        f"{name} {getattr(sampling, name)}"
        for name in ("top_k", "top_p", "min_p")
        if getattr(sampling, name) != getattr(Sampling(), name)
    ]
    return ", ".join([model, f"temperature {sampling.temperature:g}", *cuts, f"seed {scene.seed}"])


def _polite(pieces: list[str]) -> list[str]:
    """A hot sample can hold any word of the vocabulary, and differs between machines."""
    words = {word.rstrip("*") for word, weight in word_weights().items() if weight >= HIDDEN_FROM}
    return [" ▒▒▒" if piece.strip().lower() in words else piece for piece in pieces]


class _Screen:
    """One comparison, redrawn as its replies grow. It shows what `censor` leaves of them."""

    def __init__(self, comparison: Comparison, live: Live, censor: Callable[[list[str]], list[str]]) -> None:
        self.comparison, self._live, self._censor, self._drawn = comparison, live, censor, 0.0

    def show(self, side: str, reply: ShownReply) -> None:
        shown: dict[str, Any] = {side: replace(reply, pieces=self._censor(reply.pieces))}
        self.comparison = replace(self.comparison, **shown)
        self._live.update(render(self.comparison), refresh=True)
        self._drawn = time.monotonic()

    def glance(self, side: str, reply: Callable[[], ShownReply]) -> None:
        if self._live.console.is_terminal and time.monotonic() - self._drawn > REDRAW:
            self.show(side, reply())


def _play(act: Act, console: Console, polite: bool) -> list[Comparison]:
    scenes, name, policy = act
    model, tokenizer = load_quietly(name)
    guards = {
        "unguarded": TipGuard(model, tokenizer, policy=policy.watching()),
        "guarded": TipGuard(model, tokenizer, policy=policy),
    }
    censor, comparisons = _polite if polite else partial(redact, policy.sources), []
    for scene in scenes:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            (prompt,) = redact(policy.sources, [scene.prompt])
            screen = _Screen(Comparison(scene.title, prompt, _describe(scene, name)), live, censor)
            for side, guard in guards.items():
                reply = generate_reply(model, tokenizer, guard, *scene[1:], partial(screen.glance, side))
                screen.show(side, reply)
        console.print(render(screen.comparison))
        comparisons.append(screen.comparison)
    return comparisons


def show(acts: Sequence[Act], as_json: bool, html: Path | None, polite: bool = False) -> None:
    console = Console(quiet=as_json)
    console.print(legend())
    comparisons = [comparison for act in acts for comparison in _play(act, console, polite)]
    if as_json:
        results = [comparison.to_dict() for comparison in comparisons]
        print(json.dumps(results if len(results) > 1 else results[0], indent=2, allow_nan=False))
    if html is not None:
        write_atomically(html, render_page(comparisons))
        print(f"Wrote {html}", file=sys.stderr)
