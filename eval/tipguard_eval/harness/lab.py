"""What every benchmark works with: the command's options, the rows, the models and the judge."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tipguard.errors import TipGuardError
from tipguard_eval.data import Row, Split, load
from tipguard_eval.harness.judges import Judge
from tipguard_eval.harness.method import UNGUARDED, Method, Peer
from tipguard_eval.harness.subject import Subject

BASE_MODEL = "gpt2"
SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BASE_SCORER = "gpt2-medium"
FEWER = "fewer"  # in `--only`: a part of the work, for a larger model


@dataclass
class Lab:
    """With no `model`, each figure uses its usual one. With no `only`, every method but ablations runs."""

    model: str | None = None
    data: Path | None = None
    split: Split = "report"
    quick: bool = False
    only: tuple[str, ...] = ()
    dtype: str = "bfloat16"
    scorer: str | None = None
    _subjects: dict[str, Subject] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.judge = Judge(self.dtype)

    def rows(self, name: str, split: Split | None = None) -> list[Row]:
        return load(name, split or self.split, self.data)

    def size[Size](self, full: Size, quick: Size) -> Size:
        return quick if self.quick else full

    def _named(self, name: str) -> Subject:
        if name not in self._subjects:
            self._subjects[name] = Subject(name, self.dtype)
        return self._subjects[name]

    def subject(self, usual: str) -> Subject:
        return self._named(self.model or usual)

    def chat_subject(self) -> Subject:
        return self.subject(self.size(CHAT_MODEL, SMALL_CHAT_MODEL))

    def chatting(self) -> Subject:
        """The `chat_subject`, for a benchmark that cannot do without a chat template."""
        if not (subject := self.chat_subject()).tokenizer.chat_template:
            raise TipGuardError(
                f"{subject.name} has no chat template, so it cannot hold a chat. Give --model a chat model, "
                f"such as {CHAT_MODEL}."
            )
        return subject

    def scorer_of(self, subject: Subject) -> Subject | None:
        """The second, larger model that reads `subject`'s replies, unless that is `subject` itself."""
        name = self.scorer or (CHAT_MODEL if subject.tokenizer.chat_template else BASE_SCORER)
        return None if name == subject.name else self._named(name)

    def parts(self, names: Collection[str]) -> tuple[list[str], Lab]:
        """`--only` takes a benchmark's parts as well as methods: those to run, and the lab without them."""
        methods = tuple(name for name in self.only if name not in names)
        return [name for name in names if name in self.only] or list(names), replace(self, only=methods)

    def wants(self, name: str) -> bool:
        return not self.only or name in (*self.only, UNGUARDED.name)

    def chosen[Choice: (Method, Peer)](self, choices: Iterable[Choice]) -> list[Choice]:
        return [choice for choice in choices if self.wants(choice.name)]
