"""A tokenizer whose chat template has thoughts and tools, marked by special tokens."""

import copy

from support import tiny_tokenizer

MARKS = ["<think>", "</think>", "<call>", "</call>"]
TEMPLATE = (
    "{% if tools %}tools: {{ tools | map(attribute='function.name') | join }}<end>{% endif %}"
    "{% for m in messages %}{{ m.role }}:\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>\n{% endif %}"
    "{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n<think>{% if enable_thinking is false %}</think>\n{% endif %}"
    "{% endif %}"
)
RESPONSE = {
    "start_anchor": "assistant:\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"},
        "content": {"close": "<end>"},
    },
}
SIZE = 1200 + len(MARKS)


def thinking_tokenizer():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_special_tokens({"extra_special_tokens": MARKS})
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, RESPONSE
    return tokenizer
