"""Reading a policy from a TOML file or a dict. No message here repeats a phrase, which may be a secret."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tipguard.basins import BUILT_IN, DEFAULT
from tipguard.basins.base import ActionName
from tipguard.basins.fitted.basin import check_name
from tipguard.basins.phrases import Phrases
from tipguard.basins.tips import TIPPED
from tipguard.control.policy import Clause, Policy
from tipguard.errors import TipGuardError, nearest
from tipguard.store.catalogue import ExampleFile, Source
from tipguard.store.files import load_basin

LARGEST_POLICY = 2**22  # bytes
LONGEST_FALLBACK = 2000  # characters
ACTIONS = get_args(ActionName.__value__)

type _Path = Annotated[Path, Field(strict=False)]
type _Fallback = Annotated[str, Field(max_length=LONGEST_FALLBACK)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


class _Basin(_Table):
    action: ActionName | None = None
    threshold: float = Field(default=TIPPED, gt=0, le=1)
    fallback: _Fallback | None = None
    fallbacks: dict[str, _Fallback] = {}
    examples: _Path | None = None
    file: _Path | None = None
    phrases: list[str] = Field(default=[], strict=False, repr=False)
    system_prompt: bool = False


class _Policy(_Table):
    fallback: _Fallback | None = None
    strength: float = Field(1.0, ge=0, allow_inf_nan=False)
    basins: dict[str, _Basin] = Field({name: _Basin() for name in DEFAULT})


def _explain(fault: Any) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        keys = (_Policy if len(fault["loc"]) == 1 else _Basin).model_fields
        if len(fault["loc"]) == 1 and place in BUILT_IN:
            return f"there is no key `{place}`. Did you mean `basins.{place}`?"
        return f"there is no key `{place}`.{nearest(fault['loc'][-1], keys)} The keys are {', '.join(keys)}."
    if fault["type"] == "literal_error":
        given = fault["input"]
        return f"`{place}` is {given!r}.{nearest(given, ACTIONS)} The actions are {', '.join(ACTIONS)}."
    if fault["type"] in ("model_type", "dict_type"):
        return f"`{place}` must be a table, as in [basins.{DEFAULT[0]}]."
    return f"`{place}`: {fault['msg']}."


def _existing(path: Path, what: str) -> Path:
    if not path.is_file():
        others = [one.name for one in path.parent.glob("*") if one.is_file()]
        raise TipGuardError(f"{what} {path} is not a file.{nearest(path.name, others)}")
    return path


def _source(name: str, table: _Basin, folder: Path, given: Mapping[str, Source]) -> Source:
    known = {**BUILT_IN, **given}
    kinds = [key for key in ("examples", "file") if getattr(table, key)]
    kinds += ["phrases"] if table.phrases or table.system_prompt else []
    if len(kinds) > 1 or (kinds and name in known):
        other = f"`{kinds[1]}`" if len(kinds) > 1 else "the name of another basin"
        raise TipGuardError(f"`basins.{name}` has both `{kinds[0]}` and {other}. Give each its own table.")
    if not kinds:
        if name not in known:
            raise TipGuardError(
                f"there is no basin `{name}`.{nearest(name, known)} The built-in ones are "
                f"{', '.join(BUILT_IN)}. Your own needs `examples`, `file`, `phrases` or `system_prompt`."
            )
        return known[name]
    check_name(name)
    if path := table.examples or table.file:
        path = _existing(folder / path.expanduser(), f"`basins.{name}.{kinds[0]}`:")
        return ExampleFile.at(name, path) if table.examples else load_basin(path)
    return Phrases(tuple(table.phrases), table.system_prompt)


def _fallbacks(name: str, table: _Basin, given: Mapping[str, Source]) -> Mapping[str, str]:
    kinds = getattr({**BUILT_IN, **given}.get(name), "fallbacks", {})
    for kind in table.fallbacks.keys() - kinds.keys():
        others = f"Its kinds are {', '.join(kinds)}." if kinds else "It has only one, under `fallback`."
        raise TipGuardError(f"`basins.{name}` has no fallback for `{kind}`.{nearest(kind, kinds)} {others}")
    return table.fallbacks


def _load(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_POLICY:
        raise TipGuardError(f"it is over {LARGEST_POLICY:,} bytes.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise TipGuardError("it is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise TipGuardError(
            f"line {error.lineno}, column {error.colno} is not valid TOML: {error.msg}."
        ) from None
    except (OSError, RecursionError) as error:
        raise TipGuardError(f"it cannot be read ({error}).") from None


def read_policy(policy: object, given: Mapping[str, Source]) -> Policy:
    """Paths in a file start from its folder. The `given` basins join it, and a table may name one."""
    if not isinstance(policy, str | os.PathLike | Mapping):
        raise TipGuardError(f"`policy` must be a TOML file's path or a dict, not a {type(policy).__name__}.")
    if isinstance(policy, str) and "\n" in policy:
        raise TipGuardError("`policy` must be a file's path, not its text. For text, use tomllib.loads.")
    path = None if isinstance(policy, Mapping) else _existing(Path(policy).expanduser(), "The policy")
    try:
        try:
            stated = _Policy.model_validate(_load(path) if path else dict(policy))  # type: ignore[arg-type]
        except ValidationError as error:
            raise TipGuardError(" ".join(map(_explain, error.errors()[:3]))) from None
        tables = stated.basins | {name: _Basin() for name in given if name not in stated.basins}
        clauses = {
            name: Clause(
                _source(name, table, path.parent if path else Path(), given),
                table.action,
                table.threshold,
                stated.fallback if table.fallback is None else table.fallback,
                _fallbacks(name, table, given),
            )
            for name, table in tables.items()
        }
    except TipGuardError as error:
        raise TipGuardError(f"In the policy{f' {path}' if path else ''}, {error}") from None
    return Policy(clauses, stated.strength, path)
