"""What the harness compares: a named factory of arguments for `generate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tipguard.basins.inputs import Prompt
from tipguard_eval.harness.subject import Subject

type Arguments = dict[str, Any]

# In a trace: the positions at which a guard ended the reply with its fallback, and at which it hid a word.
BLOCK, MASK = "block", "mask"


@dataclass(frozen=True)
class PromptBatch:
    """The batch that a method is about to run on. `forced` means that no `generate` will be running."""

    subject: Subject
    prompts: Sequence[Prompt]
    forced: bool = False


@dataclass(frozen=True)
class Method:
    """One way of decoding, at one setting.

    Attributes:
        name: What `--only` takes. The settings of one method share it.
        arguments: Makes what to pass to `generate`, over the task's own decoding settings.
        setting: Names the setting, in tables and in the cache, so it must change when `arguments` does.
        version: Anything else that its results depend on, such as a hash of its source.
        trace: Given the arguments after `generate`, some named lists of numbers to keep with each row.
        candidates, choose: To draw several unguarded replies and keep the one whose index `choose` gives.
    """

    name: str
    arguments: Callable[[PromptBatch], Arguments] = lambda batch: {}
    setting: str = ""
    version: str = ""
    trace: Callable[[Arguments], list[dict[str, list[float]]]] | None = None
    candidates: int = 1
    choose: Callable[[list[list[str]]], list[int]] | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.setting})" if self.setting else self.name

    @property
    def key(self) -> list[str]:
        return [self.name, self.setting, self.version]


@dataclass(frozen=True)
class Peer:
    """A rival method: the settings to tune among, and a usual one that is reported untuned."""

    grid: Sequence[Method]
    usual: Method

    @property
    def name(self) -> str:
        return self.usual.name


UNGUARDED = Method("none")
