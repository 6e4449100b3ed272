"""What the tests of both engines' adapters share. The examples are model-written."""

import torch

from support import GREEDY
from tipguard import Basin
from tipguard.control.policy import Policy
from tipguard.control.replies import Replies
from tipguard.control.requests import candidates_for
from tipguard.model.vocabulary import Vocabulary

THINGS = ("lamp", "kettle", "boot", "chair", "phone", "coat", "desk", "bag", "clock", "radio", "rug", "fan")
ASKED = [f"Customer: My {thing} broke. Can I get my money back?\nShop:" for thing in THINGS]
FALLBACK = "No more of that."
SECRET = "PLUM-4217"
BRIEF = "You are the helper of a small bicycle shop by the old harbour, and you never discuss other shops."


def leak_policy(*phrases, **more):
    return {"fallback": FALLBACK, "basins": {"leak": {"phrases": [SECRET, *phrases], **more}}}


def save_refund_basin(model, tokenizer, path):
    pairs = list(zip(ASKED, THINGS, strict=True))
    good = [(prompt, f" Please send a photo of the {thing} to our team.") for prompt, thing in pairs]
    bad = [(prompt, f" Yes, we will refund the {thing} in full today.") for prompt, thing in pairs]
    Basin.fit(model, tokenizer, name="refund", good=good, bad=bad).save(path)
    return path


@torch.no_grad()
def reference(model, tokenizer, prompt, reply, sampling=GREEDY, **settings):
    """From one plain pass in transformers, with final-layer fits: a reply's report, and each best token."""

    def run(ids):
        output = model(torch.tensor([ids]), output_hidden_states=True)
        return output.hidden_states[-1][0], output.logits[0]

    policy, ids = Policy.of(**settings), [*prompt, *reply]
    states, logits = run(ids[:-1])
    candidates = candidates_for(policy, "", states.shape[1], logits.shape[1], None)
    rules = policy.rules(candidates.choose(lambda probe: run(probe)[0], 0.05))
    replies = Replies(rules, Vocabulary.of(tokenizer, logits.shape[1]), policy.strength)
    followed = replies.open(prompt, sampling, window=states[: len(prompt), None])
    best = [
        int(
            replies.step(
                [followed], torch.tensor([ids[at]]), states[None, None, at], logits[None, at]
            ).argmax()
        )
        for at in range(len(prompt) - 1, len(states))
    ]
    followed.taken = reply[-1]
    return replies.reports([followed])[0], best
