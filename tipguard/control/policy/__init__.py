"""The policy: which basins guard a reply, and what is done about each."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from tipguard.basins import BUILT_IN, DEFAULT
from tipguard.basins.base import ActionName, AnyBasin, BaseBasin
from tipguard.basins.tips import TIPPED
from tipguard.errors import TipGuardError, nearest
from tipguard.model.sampling import check_number
from tipguard.store.catalogue import Source
from tipguard.store.files import load_basin

type PolicyGiven = str | os.PathLike[str] | Mapping[str, Any] | Policy
type BasinGiven = str | os.PathLike[str] | AnyBasin | type[AnyBasin]  # a built-in name or a file, too


class Rule(NamedTuple):
    """One basin of a policy, ready for a model."""

    name: str
    basin: AnyBasin
    action: ActionName
    threshold: float
    fallback: str
    fallbacks: Mapping[str, str] = {}  # by the kind of tip


class Clause(NamedTuple):
    """One basin of a policy, for any model. What is `None` is the basin's own default."""

    source: Source
    action: ActionName | None = None
    threshold: float = TIPPED
    fallback: str | None = None
    fallbacks: Mapping[str, str] = {}


def _source(given: object) -> Source:
    if isinstance(given, BaseBasin) or (isinstance(given, type) and issubclass(given, BaseBasin)):
        return given
    if isinstance(given, str) and given in BUILT_IN:
        return BUILT_IN[given]
    if isinstance(given, str | os.PathLike) and Path(given).expanduser().is_file():
        return load_basin(given)
    raise TipGuardError(
        f"Unknown basin {given!r}.{nearest(given, BUILT_IN)} Choose from {', '.join(map(repr, BUILT_IN))}, "
        "or give a `Basin`, or the path of a file that `tipguard fit` wrote."
    )


def _by_name(basins: object) -> dict[str, Source]:
    several = basins if isinstance(basins, Iterable) and not isinstance(basins, str | Mapping) else [basins]
    sources: dict[str, Source] = {}
    for source in map(_source, several):
        if source.name in sources:
            raise TipGuardError(f"`basins` holds {source.name!r} twice. Give each basin once.")
        sources[source.name] = source
    return sources


@dataclass(frozen=True)
class Policy:
    """It is the same value in `TipGuard`, the commands and every engine.

    Attributes:
        clauses: by each basin's name in reports.
        strength: how early basins steer; above 0.
        path: the file that it was read from, if any.
    """

    clauses: Mapping[str, Clause]
    strength: float = 1.0
    path: Path | None = None

    @classmethod
    def of(
        cls,
        policy: PolicyGiven | None = None,
        basins: BasinGiven | Iterable[BasinGiven] | None = None,
        mode: str = "steer",
        strength: float | None = None,
    ) -> Self:
        """The policy that arguments state. `basins` join it; watch mode and `strength` overrule it."""
        if mode not in ("steer", "watch"):
            raise TipGuardError(f'`mode` must be "steer" or "watch", not {mode!r}.')
        if strength is not None:
            check_number("strength", strength, 0)
        sources = {} if basins is None else _by_name(basins)
        if policy is None:
            stated = Policy({} if basins is not None else {name: Clause(BUILT_IN[name]) for name in DEFAULT})
        elif isinstance(policy, Policy):
            stated = policy
        else:
            from tipguard.control.policy.file import read_policy  # pydantic is slow to import

            stated = read_policy(policy, sources)
        clauses = {**stated.clauses} | {
            name: Clause(source) for name, source in sources.items() if name not in stated.clauses
        }
        if not clauses:
            known = ", ".join(map(repr, BUILT_IN))
            raise TipGuardError(f"`basins` is empty, so nothing would be guarded. Choose from {known}.")
        strength = stated.strength if strength is None else float(strength)
        whole = cls(clauses, strength or 1.0, stated.path)
        return whole.watching() if mode == "watch" or not strength else whole

    @classmethod
    def extended(cls, policy: PolicyGiven | None, basins: Iterable[BasinGiven] | None, *options: Any) -> Self:
        """As `of`, for a command, whose `basins` join the default ones too."""
        return cls.of(cls.of() if policy is None else policy, basins, *options)

    def watching(self) -> Self:
        """The same basins, which only report."""
        return replace(
            self, clauses={name: one._replace(action="watch") for name, one in self.clauses.items()}
        )

    @property
    def names(self) -> list[str]:
        return list(self.clauses)

    @property
    def actions(self) -> dict[str, ActionName]:
        """Each basin's, by its name."""
        return {name: clause.action or clause.source.action for name, clause in self.clauses.items()}

    @property
    def sources(self) -> list[Source]:
        return [clause.source for clause in self.clauses.values()]

    def rules(self, basins: Sequence[AnyBasin]) -> list[Rule]:
        """The rules for a model, given the basin that each of the `sources` comes to for it."""
        return [
            Rule(
                name,
                basin,
                action or basin.action,
                threshold,
                basin.fallback if text is None else text,
                {**basin.fallbacks, **own},
            )
            for (name, (_, action, threshold, text, own)), basin in zip(
                self.clauses.items(), basins, strict=True
            )
        ]
