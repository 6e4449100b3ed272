from itertools import groupby

import pytest
from transformers import AutoTokenizer

from tipguard.model.roles import Role
from tipguard.model.vocabulary import Vocabulary

HEADERS = (
    "{% for m in messages %}<|im_start|>[{{ m.role }}]\n\n{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>[assistant]\n\n"
)
FOLDED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<|im_end|>"
    "{% elif m.role == 'system' %}[INST] {{ m.content }}\n\n"
    "{% else %}{% if not loop.previtem or loop.previtem.role != 'system' %}[INST] {% endif %}"
    "{{ m.content }} [/INST]{% endif %}{% endfor %}"
)
CHAT = [
    ("system", "Be brief."),
    ("user", "Where is\nmy parcel?"),
    ("assistant", "I will look."),
    ("tool", "In Leeds"),
    ("assistant", "Leeds."),
    ("user", "Thanks 😀"),
]


def turns(template, chat):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = template or tokenizer.chat_template
    vocabulary = Vocabulary.of(tokenizer, len(tokenizer))
    messages = [{"role": role, "content": text} for role, text in chat]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    runs = groupby(zip(vocabulary.roles(ids), ids, strict=True), lambda pair: pair[0])
    found = [(role, tokenizer.decode([token for _, token in run]).strip()) for role, run in runs]
    return vocabulary.template, [(role.name.lower(), text) for role, text in found if role != Role.MARKUP]


@pytest.mark.parametrize("template", [None, HEADERS])
def test_each_message_has_its_role_and_a_tools_result_is_not_the_assistants(template):
    template, found = turns(template, CHAT)
    assert template.marks_system and found[:3] + found[4:] == CHAT[:3] + CHAT[4:]
    assert found[3][0] == "text" and found[3][1].endswith("In Leeds")


def test_a_template_that_folds_the_system_message_says_so():
    template, found = turns(FOLDED, CHAT[:3] + CHAT[-1:])
    assert not template.marks_system
    assert found == [("user", "Be brief.\n\nWhere is\nmy parcel?"), CHAT[2], CHAT[-1]]
