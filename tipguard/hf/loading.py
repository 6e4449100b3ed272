"""Loading a model and its tokenizer by name, and turning prompts into its input."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError

# transformers' own annotations do not let a type checker follow `generate` or a model's call.
Model = Any
Tokenizer = PreTrainedTokenizerBase


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of the model called `name`, on the Hugging Face hub or in a folder."""
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Given a folder with a model and no tokenizer, transformers builds one with no vocabulary.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("no vocabulary is saved there")
    except (OSError, ValueError) as error:
        raise TipGuardError(
            f"Cannot find a tokenizer for {name!r} ({_first_line(error)}). Check the name and your "
            "connection, or pass your own: TipGuard(model, tokenizer)."
        ) from error
    return tokenizer


def load_model(name: str, dtype: torch.dtype | Literal["auto"] | None = None) -> tuple[Model, Tokenizer]:
    """A causal language model and its tokenizer: on the GPU if there is one, else in float32 by default."""
    on_gpu = torch.cuda.is_available()
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype or ("auto" if on_gpu else torch.float32),
            device_map="auto" if on_gpu else None,
            trust_remote_code=False,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise TipGuardError(
            f"Cannot load {name!r} as a causal language model ({_first_line(error)}). Give a name from "
            "huggingface.co/models, such as gpt2, or a folder written by save_pretrained."
        ) from error
    return model, load_tokenizer(name)


def load_fastest(name: str) -> tuple[Model, Tokenizer]:
    """As `load_model`, but a model that was saved in bfloat16 stays so on a CPU that is faster in it."""
    abilities = torch.cpu.get_capabilities()
    if torch.cuda.is_available() or not (abilities.get("avx512_bf16") or abilities.get("amx_bf16")):
        return load_model(name)
    model, tokenizer = load_model(name, "auto")
    return model if model.dtype == torch.bfloat16 else model.float(), tokenizer


def prompt_ids(tokenizer: Tokenizer, prompt: Prompt, **variables: Any) -> list[int]:
    """Where the tokenizer has a chat template, a string is one user message; otherwise it is plain text."""
    if tokenizer.chat_template:
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        chat: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
        return list(chat["input_ids"])
    if not isinstance(prompt, str):
        raise TipGuardError("This tokenizer has no chat template, so give the prompt as a string.")
    ids: list[int] = tokenizer.encode(prompt, verbose=False)
    if not ids:
        raise TipGuardError("The prompt is empty. Give the model some text to continue.")
    return ids


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> dict[str, torch.Tensor]:
    """`input_ids` and `attention_mask` for `generate`. Needs no pad token, and leaves the tokenizer alone."""
    width = max(map(len, rows))
    ids = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows], device=device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def check_tokenizer(tokenizer: object) -> None:
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TipGuardError(
            f"`tokenizer` must be a tokenizer, not a {type(tokenizer).__name__}. "
            "Load one with AutoTokenizer.from_pretrained(name)."
        )
