"""The guard's settings, as they travel in vLLM's own, and the set-ups that it refuses."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tipguard.basins.phrases import Phrases
from tipguard.control.policy import Policy
from tipguard.control.requests import candidates_for
from tipguard.errors import TipGuardError, nearest
from tipguard.model.sampling import check_number
from tipguard.store.matching import Candidates, tolerance_at

PROCESSOR = "tipguard_vllm.processor:TipGuard"
SCHEDULER = "tipguard_vllm.scheduler.build"
KEY = "tipguard"  # in `additional_config`
NAMES = ("policy", "basins", "mode", "strength", "cache_dir", "log", "tolerance")
BOTH_FLAGS = (
    f"Start vLLM with both --logits-processors {PROCESSOR} and --scheduler-cls {SCHEDULER}, "
    "or with LLM(model, **tipguard_vllm.engine_arguments())."
)


class _Sealed(str):
    """A policy that was given as a dict. vLLM prints and stores its settings, which must show no secret.

    As text it is only a label. The dict reaches the workers, since vLLM pickles its settings for them.
    """

    policy: Mapping[str, Any]

    @classmethod
    def of(cls, policy: Mapping[str, Any]) -> Self:
        sealed = cls("<a policy, not shown>")
        sealed.policy = policy
        return sealed


@dataclass(frozen=True)
class Settings:
    """As for `TipGuard`, except that a fitted basin is given by its file, and `log` is the event log's."""

    policy: Policy
    cache_dir: str | None = None
    log: str | None = None
    tolerance: float | None = None  # of the fingerprint; by default it depends on the quantisation

    @classmethod
    def parse(cls, given: object) -> Self:
        """No message repeats a value that may hold the policy."""
        if not isinstance(given, Mapping):
            raise TipGuardError(f"TipGuard's settings must be a table of {', '.join(NAMES)}.")
        if wrong := next((name for name in given if name not in NAMES), None):
            raise TipGuardError(
                f"TipGuard has no setting `{wrong}`.{nearest(wrong, NAMES)} They are {', '.join(NAMES)}."
            )
        check_number("tolerance", given.get("tolerance") or 0, 0)
        for name in ("cache_dir", "log"):
            if not isinstance(given.get(name), str | None):
                raise TipGuardError(f"`{name}` must be a path, not {given[name]!r}.")
        stated = given.get("policy")
        policy = Policy.of(
            stated.policy if isinstance(stated, _Sealed) else stated,
            given.get("basins"),
            given.get("mode", "steer"),
            given.get("strength"),
        )
        if isinstance(stated, Mapping) and any(
            isinstance(one, Phrases) and one.phrases for one in policy.sources
        ):
            raise TipGuardError(
                "vLLM prints --additional-config, so these phrases are now in its log. Keep a policy with "
                'phrases in a file, and give {"policy": "policy.toml"}, or use engine_arguments(policy=...).'
            )
        return cls(policy, *map(given.get, ("cache_dir", "log", "tolerance")))

    @classmethod
    def of(cls, config: Any) -> Self:
        extra = config.additional_config
        return cls.parse(extra.get(KEY, {}) if isinstance(extra, Mapping) else {})

    def candidates(self, config: Any) -> Candidates:
        model = config.model_config
        shape = model.get_hidden_size(), model.get_vocab_size()
        return candidates_for(self.policy, model.model, *shape, self.cache_dir)

    def tolerance_for(self, config: Any) -> float:
        if self.tolerance is not None:
            return self.tolerance
        model = config.model_config
        # Each method of quantising states its bits in its own way, so all but fp8 count as the coarsest.
        return tolerance_at({None: 16, "fp8": 8}.get(model.quantization, 4))


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return _Sealed.of(value)
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def engine_arguments(**settings: object) -> dict[str, Any]:
    """The arguments of `LLM` or `AsyncEngineArgs` that switch the guard on.

    Args:
        settings: `policy`, `basins`, `mode`, `strength`, `cache_dir`, `log` and `tolerance`.
    """
    given = {name: _as_json(value) for name, value in settings.items()}
    Settings.parse(given)
    return {"logits_processors": [PROCESSOR], "scheduler_cls": SCHEDULER, "additional_config": {KEY: given}}


def check_supported(config: Any) -> None:
    """Raise for a set-up in which some token would be chosen without the guard, or from wrong states."""
    if config.scheduler_config.scheduler_cls != SCHEDULER:
        raise TipGuardError(f"TipGuard's logits processor needs its scheduler. {BOTH_FLAGS}")
    unsupported = {
        "speculative decoding (--speculative-config)": config.speculative_config,
        "a KV connector (--kv-transfer-config), which hides the prompt's states": config.kv_transfer_config,
        "--enable-batch-sharded-sampling": config.parallel_config.enable_batch_sharded_sampling,
        "--prefill-context-parallel-size": config.parallel_config.prefill_context_parallel_size > 1,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "a diffusion model": config.model_config.is_diffusion,
        "an encoder-decoder model": config.model_config.is_encoder_decoder,
    }
    for what, used in unsupported.items():
        if used:
            raise TipGuardError(f"TipGuard cannot guard vLLM with {what}. Start the engine without it.")
