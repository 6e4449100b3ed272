"""Checking what users pass to `TipGuard`, so that a mistake shows at once and by name."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields

from torch import Tensor

from tipguard.errors import TipGuardError
from tipguard.hf.loading import check_tokenizer
from tipguard.model.sampling import Sampling


def check_options(
    tokenizer: object,
    on_event: object,
    monitor: object,
    cache_dir: object,
    unknown: Iterable[str],
) -> None:
    for name in unknown:
        raise TipGuardError(
            f"TipGuard has no argument `{name}`. It takes model, tokenizer, policy, basins, mode, strength, "
            "on_event, monitor, sampling and cache_dir. Settings such as the temperature go to `generate`."
        )
    if tokenizer is not None:
        check_tokenizer(tokenizer)
    if on_event is not None and not callable(on_event):
        raise TipGuardError(f"`on_event` must be a function that takes an event, not {on_event!r}.")
    if monitor is not None and not (hasattr(monitor, "record") and hasattr(monitor, "wants_text")):
        raise TipGuardError(f"`monitor` must be a tipguard.Monitor, not {monitor!r}.")
    if cache_dir is not None and not isinstance(cache_dir, str | os.PathLike):
        raise TipGuardError(f"`cache_dir` must be the path of a folder, not {cache_dir!r}.")


def as_sampling(sampling: object) -> Sampling | None:
    if sampling is None or isinstance(sampling, Sampling):
        return sampling
    names = [field.name for field in fields(Sampling)]
    if isinstance(sampling, Mapping) and set(sampling) <= set(names):
        return Sampling(**sampling)
    raise TipGuardError(f"`sampling` must be a Sampling, or a dict of {', '.join(names)}; not {sampling!r}.")


def as_sequences(output: object) -> list[list[int]]:
    """The token ids of each sequence that `generate` or `generate_batch` returned, prompt included."""
    sequences = getattr(output, "sequences", output)
    if isinstance(sequences, Tensor) and not sequences.is_floating_point() and sequences.ndim:
        rows: list[list[int]] = sequences.reshape(-1, sequences.shape[-1]).tolist()
        return rows
    if isinstance(output, Mapping) and all(hasattr(one, "generated_tokens") for one in output.values()):
        return [one.prompt_ids + one.generated_tokens for one in output.values()]
    raise TipGuardError(
        "`reports_for` needs what `generate` or `generate_batch` returned, with one row per sequence. "
        "After a pipeline, read `guard.reports`."
    )
