"""How the engine will choose a token from the scores that the guard returns."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

from tipguard.errors import TipGuardError


def check_number(name: str, value: object, low: float, high: float = math.inf, kind: type = Real) -> None:
    """Raise unless `value` is a finite number from `low` to `high`."""
    number = float(value) if isinstance(value, Real) and isinstance(value, kind) else math.nan
    if isinstance(value, bool) or not (math.isfinite(number) and low <= number <= high):
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        noun = "whole number" if kind is Integral else "finite number"
        raise TipGuardError(f"`{name}` must be a {noun} {span}, not {value!r}.")


@dataclass(frozen=True)
class Sampling:
    """The settings that run after the guard. The names are those of `generate`; the defaults cut nothing."""

    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, 0, kind=Integral)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)

    @classmethod
    def of(cls, config: Any, **defaults: Any) -> Self:
        """That of a generation config. What it leaves unset comes from `defaults`, or cuts nothing."""
        settings = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(bool(config.do_sample), **defaults | given)

    @property
    def effective_temperature(self) -> float:
        """The temperature in force: 0 when decoding is greedy, or a cut leaves only the best token."""
        one_left = self.top_k == 1 or self.top_p == 0 or self.min_p == 1
        return self.temperature if self.do_sample and not one_left else 0.0
