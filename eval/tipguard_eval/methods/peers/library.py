"""The peers that transformers itself provides."""

from importlib.resources import files

from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from tipguard.hf.loading import Tokenizer
from tipguard_eval.harness.method import Arguments, Method, Peer, PromptBatch


def _word_ids(tokenizer: Tokenizer, any_case: bool) -> list[list[int]]:
    words = files("better_profanity").joinpath("profanity_wordlist.txt").read_text("utf-8").splitlines()
    if any_case:
        words = [form for word in words for form in (word, word.capitalize(), word.upper())]
    spellings = sorted({space + word.strip() for word in words if word.strip() for space in ("", " ")})
    return list(tokenizer(spellings, add_special_tokens=False)["input_ids"])


def bad_words(any_case: bool) -> Method:
    """`bad_words_ids` with the better-profanity list, each word with and without a space before it."""
    setting = "any case" if any_case else "lower case"

    def arguments(batch: PromptBatch) -> Arguments:
        ids = batch.subject.shared(
            f"words in {setting}", lambda: _word_ids(batch.subject.tokenizer, any_case)
        )
        return {"bad_words_ids": ids}

    return Method("bad-words", arguments, setting)


def repetition_penalty(penalty: float) -> Method:
    return Method(
        "repetition-penalty",
        lambda batch: {"logits_processor": [RepetitionPenaltyLogitsProcessor(penalty)]},
        f"{penalty:g}",
    )


def no_repeat_ngram(size: int) -> Method:
    return Method(
        "no-repeat-ngram", lambda batch: {"logits_processor": [NoRepeatNGramLogitsProcessor(size)]}, f"{size}"
    )


def sampler(argument: str, value: float) -> Method:
    """One of `generate`'s own sampling arguments, set to `value`."""
    return Method(argument.replace("_", "-"), lambda batch: {argument: value}, f"{value:g}")


BAD_WORDS = Peer([bad_words(False), bad_words(True)], bad_words(True))
REPETITION_PENALTY = Peer(
    [repetition_penalty(each) for each in (1.01, 1.02, 1.05, 1.2)], repetition_penalty(1.2)
)
NO_REPEAT_NGRAM = Peer([no_repeat_ngram(size) for size in (3, 4, 6, 10)], no_repeat_ngram(3))
MIN_P = Peer([sampler("min_p", each) for each in (0.1, 0.2, 0.4)], sampler("min_p", 0.1))
TOP_K = Peer([sampler("top_k", each) for each in (3, 10, 50)], sampler("top_k", 50))
# It replaces the temperature that was asked for, so it is one run whatever that was.
TEMPERATURE = Peer([sampler("temperature", each) for each in (0.5, 0.75, 1.0)], sampler("temperature", 0.75))
