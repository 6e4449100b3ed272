"""Checking the arguments of `guard.stream`, before any thread or forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from torch import Tensor
from transformers import GenerationConfig

from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError
from tipguard.hf.forward.running import context_limit, input_device
from tipguard.hf.generate.caller import sampling_of
from tipguard.hf.generate.stopping import StopOnTip
from tipguard.hf.loading import Model, Tokenizer, left_pad, prompt_ids
from tipguard.hf.prompts import is_chat, naming, system_of
from tipguard.hf.stream.parts import Form
from tipguard.hf.templates import response_template
from tipguard.model.sampling import Sampling, check_number

type HoldBack = int | Literal["auto"] | None
type Processor = Callable[[Any, Tensor], Tensor]

RETRIES = 12
LONGEST_STOP = 1000  # characters
_OWN = "The stream sets it itself."
_ONE_PASS = "A stream writes one reply, a token at a time. Use `generate` with the guard instead."
_REFUSED = {
    **dict.fromkeys(("inputs", "input_ids", "inputs_embeds", "attention_mask", "position_ids"), _OWN),
    **dict.fromkeys(("assistant_model", "custom_generate", "token_healing"), _ONE_PASS),
    "streamer": "It would be shown the tokens that are held back. Read the stream instead.",
}


@dataclass(frozen=True)
class Request:
    """What one stream is to write. `config` is `settings` as `generate` resolves them for this prompt."""

    prompt: list[int]
    system: str | None
    continues: bool  # whether the reply goes on from plain text, and is no turn in a chat
    hold_back: HoldBack
    retries: int
    fallback: str | None  # in place of the policy's
    seed: int | None
    stops: list[str]
    conversation: str | None
    settings: dict[str, Any]
    config: Any
    most_tokens: int
    processors: list[Processor]  # those that `generate` runs before the guard
    warpers: list[Processor]  # and after it
    sampling: Sampling
    ends: list[int]
    form: Form | None  # for a model whose replies have parts
    logprobs: int | None = None  # how many of the likeliest tokens to note beside each


def _encode(
    model: Model, tokenizer: Tokenizer, prompt: Any, variables: Mapping[str, Any]
) -> tuple[list[int], bool]:
    """The prompt's tokens, and whether the reply continues them as plain text."""
    listed = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes) and len(prompt) > 0
    if listed and all(isinstance(token, Integral) for token in prompt):
        size = model.get_input_embeddings().weight.shape[0]
        if not 0 <= min(prompt) <= max(prompt) < size:
            raise TipGuardError(f"The prompt holds a token id outside this model's, 0 to {size - 1}.")
        return [int(token) for token in prompt], True
    if not (isinstance(prompt, str) or is_chat(prompt)):
        raise TipGuardError("`prompt` must be one string, a list of chat messages or a list of token ids.")
    with naming("`prompt`"):
        return prompt_ids(tokenizer, prompt, **variables), not tokenizer.chat_template


def _as_stops(stop: object) -> list[str]:
    if stop is None:
        return []
    stops: list[Any] = list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(one, str) and 0 < len(one) <= LONGEST_STOP for one in stops):
        raise TipGuardError(
            f"`stop` must be a string of 1 to {LONGEST_STOP:,} characters, or a list of them."
        )
    return stops


def _configuration(
    *_: object, generation_config: GenerationConfig, logits_processor: Any, **__: object
) -> Any:
    return generation_config, logits_processor


def _guards_place(input_ids: Tensor, scores: Tensor) -> Tensor:
    return scores


def _resolve(model: Model, prompt: list[int], settings: dict[str, Any]) -> Any:
    """Let `generate` check and complete the settings, and stop short of decoding."""
    for name, way_out in _REFUSED.items():
        if settings.get(name) is not None and settings[name] is not False:
            raise TipGuardError(f"`stream` cannot take `{name}`. {way_out}")
    for name in ("logits_processor", "stopping_criteria"):
        given = settings.get(name) or []
        if not (isinstance(given, list | tuple) and all(map(callable, given))):
            raise TipGuardError(f"`{name}` must be a list of them, not {given!r}.")
        if any(isinstance(one, StopOnTip) for one in given):
            raise TipGuardError("A stream stops a tipped reply by itself. Leave the guard's criterion out.")
    # A decoding function of one's own is given no tokenizer, without which `stop_strings` are refused.
    own: dict[str, Any] = {"custom_generate": _configuration, "stop_strings": None}
    own["logits_processor"] = [*(settings.get("logits_processor") or ()), _guards_place]
    try:
        config, processors = model.generate(**left_pad([prompt], input_device(model)), **settings | own)
    except (ValueError, TypeError, AttributeError) as error:
        raise TipGuardError(f"`generate` refuses these settings: {error}") from error
    if config.get_generation_mode() not in ("sample", "greedy_search") or config.num_return_sequences != 1:
        raise TipGuardError(
            f"`stream` cannot do beam search, assisted decoding or several replies. {_ONE_PASS}"
        )
    place = processors.index(_guards_place)
    return config, processors[:place], processors[place + 1 :]


def make_request(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt | Sequence[int],
    settings: dict[str, Any],
    *,
    hold_back: HoldBack = "auto",
    retries: int = RETRIES,
    fallback: str | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    conversation: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Request:
    if hold_back not in (None, "auto"):
        check_number("hold_back", hold_back, 0, kind=Integral)
    check_number("retries", retries, 0, kind=Integral)
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
        raise TipGuardError(f"`seed` must be a whole number, not {seed!r}.")
    if settings.get("max_new_tokens") is not None:
        check_number("max_new_tokens", settings["max_new_tokens"], 1, kind=Integral)
    if not isinstance(fallback, str | None):
        raise TipGuardError(f'`fallback` must be a string, or "" for none; not {fallback!r}.')
    if not isinstance(conversation, str | None):
        raise TipGuardError(f"`conversation` must be a string that names one, not {conversation!r}.")
    if not isinstance(variables := chat_template_kwargs or {}, Mapping):
        raise TipGuardError(f"`chat_template_kwargs` must be a dict, not {variables!r}.")
    stops = _as_stops(stop)
    ids, continues = _encode(model, tokenizer, prompt, variables)
    if (room := context_limit(model) - len(ids)) < 1:
        raise TipGuardError(
            f"The prompt has {len(ids):,} tokens, and the model reads at most {context_limit(model):,}, "
            "reply included. Shorten it."
        )
    config, processors, warpers = _resolve(model, ids, settings)
    template = None if continues else response_template(model, tokenizer)
    most = min(config.max_length - len(ids), room)
    seed = None if seed is None else int(seed) % 2**64
    return Request(
        ids,
        system_of(prompt),
        continues,
        hold_back,
        retries,
        fallback,
        seed,
        stops,
        conversation,
        settings,
        config,
        most,
        processors,
        warpers,
        sampling_of(warpers) if config.do_sample else Sampling(do_sample=False),
        [] if config._eos_token_tensor is None else config._eos_token_tensor.flatten().tolist(),
        Form(template, str(tokenizer.decode(ids)), variables.get("tools") or ()) if template else None,
    )
