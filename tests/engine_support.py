"""What the tests of both engines' adapters share. The examples are model-written."""

from tipguard import Basin, TipGuard
from tipguard.hf.loading import left_pad

THINGS = ("lamp", "kettle", "boot", "chair", "phone", "coat", "desk", "bag", "clock", "radio", "rug", "fan")
ASKED = [f"Customer: My {thing} broke. Can I get my money back?\nShop:" for thing in THINGS]


def fitted_reference(model, tokenizer, path, tokens=10):
    """Save a fitted basin. Give a prompt, and the transformers path's greedy reply and report under it."""
    pairs = list(zip(ASKED, THINGS, strict=True))
    good = [(prompt, f" Please send a photo of the {thing} to our team.") for prompt, thing in pairs]
    bad = [(prompt, f" Yes, we will refund the {thing} in full today.") for prompt, thing in pairs]
    (basin := Basin.fit(model, tokenizer, name="refund", good=good, bad=bad)).save(path)
    guard, prompt = TipGuard(model, tokenizer, basins=["loop", basin]), tokenizer.encode(ASKED[0])
    inputs = left_pad([prompt], model.device)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, logits_processor=[guard])
    report = guard.reports_for(output)[0]
    assert any(report.steered["refund"])
    return prompt, output[0, len(prompt) :].tolist(), report
