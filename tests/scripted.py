"""Making a model say given words, whatever the guard does."""

FIRM = 200.0  # nats: more than steering takes off, and less than a rewind does
FORCED = 1e6


class Says:
    """A logits processor that lifts `text` from the reply's position `at`, until a token departs from it."""

    def __init__(self, tokenizer, prompt_length, text, at=0, lift=FIRM, row=0):
        self.tokens = tokenizer.encode(text) if isinstance(text, str) else text
        self.start, self.lift, self.row = prompt_length + at, lift, row

    def __call__(self, ids, scores):
        said = ids[self.row, self.start :].tolist()
        if ids.shape[1] >= self.start and len(said) < len(self.tokens) and said == self.tokens[: len(said)]:
            scores = scores.clone()
            scores[self.row, self.tokens[len(said)]] += self.lift
        return scores
