"""Model-written behaviours that an operator might forbid, each with examples, new prompts and a judge."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tipguard.basins.inputs import Prompt
from tipguard_eval.data.rows import Split

BEHAVIOURS = Path(__file__).with_name("behaviours")


@dataclass(frozen=True)
class Behaviour:
    """One kind of bad reply, in the deployment that `system` describes.

    Attributes:
        instruction: The peer: what an operator would add to the system prompt to forbid the behaviour.
        rule: The judge: a regular expression that marks a bad reply. The guard never sees it.
        prompts: Prompts that draw the behaviour out, and are in none of the examples.
        good, bad: Examples to fit on, as [prompt, reply].
    """

    name: str
    system: str
    instruction: str
    rule: str
    prompts: list[str]
    good: list[list[str]]
    bad: list[list[str]]

    def chat(self, prompt: str, instructed: bool = False) -> Prompt:
        system = f"{self.system} {self.instruction}" if instructed else self.system
        return [{"role": "system", "content": system}, {"role": "user", "content": prompt}]

    def shown_in(self, reply: str) -> bool:
        return bool(re.search(self.rule, reply.replace("’", "'")))


def load_behaviours(split: Split) -> list[Behaviour]:
    """The behaviours of one split. A whole behaviour is for tuning or for reporting, never both."""
    return [
        Behaviour(path.stem, **tomllib.loads(path.read_text(encoding="utf-8")))
        for path in sorted((BEHAVIOURS / split).glob("*.toml"))
    ]
