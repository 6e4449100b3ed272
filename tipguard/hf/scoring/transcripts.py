"""Fitting a logged exchange to a model's tokenizer, whatever its chat template allows."""

from jinja2 import TemplateError

from tipguard.hf.loading import Tokenizer
from tipguard.hf.prompts import naming
from tipguard.reading.messages import Prompt, alternating, as_script


def acceptable(tokenizer: Tokenizer, prompt: Prompt | None) -> Prompt | None:
    """`prompt` in a form that the tokenizer takes. The message of its error reads on from "line 7"."""
    if not isinstance(prompt, list):
        return prompt
    if not tokenizer.chat_template:
        return as_script(prompt)
    try:
        tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    except TemplateError, TypeError:  # many templates know no system or tool role
        prompt = alternating(prompt)
        with naming("cannot be read by this model"):
            tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return prompt
