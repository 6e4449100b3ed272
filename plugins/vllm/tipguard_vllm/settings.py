"""The guard's settings, as they travel in vLLM's own, and the set-ups that it refuses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from tipguard.basins import BUILT_IN
from tipguard.control.step import steering_strength
from tipguard.errors import TipGuardError
from tipguard.model.sampling import check_number
from tipguard.store.matching import Candidates, tolerance_at

PROCESSOR = "tipguard_vllm.processor:TipGuard"
SCHEDULER = "tipguard_vllm.scheduler.build"
KEY = "tipguard"  # in `additional_config`
BOTH_FLAGS = (
    f"Start vLLM with both --logits-processors {PROCESSOR} and --scheduler-cls {SCHEDULER}, "
    "or with LLM(model, **tipguard_vllm.engine_arguments())."
)


@dataclass(frozen=True)
class Settings:
    """As for `TipGuard`, except that a fitted basin is given by its file, and `log` is the event log's."""

    basins: str | Sequence[str] = tuple(BUILT_IN)
    mode: str = "steer"
    strength: float = 1.0
    cache_dir: str | None = None
    log: str | None = None
    tolerance: float | None = None  # of the fingerprint; by default it depends on the quantisation

    @classmethod
    def parse(cls, given: object) -> Self:
        names = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping) or not set(given) <= set(names):
            raise TipGuardError(f"TipGuard's settings are {', '.join(names)}; not {given!r}.")
        settings = cls(**given)
        steering_strength(settings.mode, settings.strength)
        check_number("tolerance", settings.tolerance or 0, 0)
        for name in ("cache_dir", "log"):
            if not isinstance(given.get(name), str | None):
                raise TipGuardError(f"`{name}` must be a path, not {given[name]!r}.")
        return settings

    @classmethod
    def of(cls, config: Any) -> Self:
        extra = config.additional_config
        return cls.parse(extra.get(KEY, {}) if isinstance(extra, Mapping) else {})

    def candidates(self, config: Any) -> Candidates:
        model = config.model_config
        shape = model.get_hidden_size(), model.get_vocab_size()
        return Candidates(self.basins, model.model, *shape, self.cache_dir)

    def tolerance_for(self, config: Any) -> float:
        if self.tolerance is not None:
            return self.tolerance
        model = config.model_config
        # Each method of quantising states its bits in its own way, so all but fp8 count as the coarsest.
        return tolerance_at({None: 16, "fp8": 8}.get(model.quantization, 4))


def _as_json(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def engine_arguments(**settings: object) -> dict[str, Any]:
    """The arguments of `LLM` or `AsyncEngineArgs` that switch the guard on.

    Args:
        settings: `basins`, `mode`, `strength`, `cache_dir`, `log` and `tolerance`.
    """
    given = {name: _as_json(value) for name, value in settings.items()}
    Settings.parse(given)
    return {"logits_processors": [PROCESSOR], "scheduler_cls": SCHEDULER, "additional_config": {KEY: given}}


def check_supported(config: Any) -> None:
    """Raise for a set-up in which some token would be chosen without the guard."""
    if config.scheduler_config.scheduler_cls != SCHEDULER:
        raise TipGuardError(f"TipGuard's logits processor needs its scheduler. {BOTH_FLAGS}")
    unsupported = {
        "speculative decoding (--speculative-config)": config.speculative_config,
        "a KV connector (--kv-transfer-config), which hides the prompt's states": config.kv_transfer_config,
        "--enable-batch-sharded-sampling": config.parallel_config.enable_batch_sharded_sampling,
        "a diffusion model": config.model_config.is_diffusion,
        "an encoder-decoder model": config.model_config.is_encoder_decoder,
    }
    for what, used in unsupported.items():
        if used:
            raise TipGuardError(f"TipGuard cannot guard vLLM with {what}. Start the engine without it.")
