"""Deciding what a tip comes to under the policy: nothing, a rewind, or the fallback."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from tipguard.basins.tips import LONGEST_SENTENCE, Tip, Trail
from tipguard.control.forecast import nearness
from tipguard.control.policy import Rule
from tipguard.control.records import FIRST_EVIDENCE, SUSPECT, TOP, Records, Step, path
from tipguard.control.reply import Ending, Held, Reply, Withdrawn
from tipguard.errors import TipGuardError
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.report import Action, EventKind, TakenBack

REJECTION = 1000.0  # nats off a token that led to a tip; finite, so that a grammar can still force it
FIRM_SPAN = 32  # tokens after a rewind that are steered more firmly
CERTAIN = 0.75  # the risk from which `rewrite` gives up a greedy reply, the model's one answer, for another
NEAR = 2.0  # the nearness of a tip from which a stream holds a sentence, and may draw it again
RESERVE = 2  # retries that near misses leave for tips


def _whole(rule: Rule, trail: Trail) -> Tip | None:
    """Some replies show what they are only once they are whole, although no one token tipped them."""
    untipped = trail.ended and trail.step and trail.depths.max() < rule.threshold
    if untipped and (overall := rule.basin.overall(trail)) >= rule.threshold:
        onset = trail.tip().onset
        return Tip(onset, onset, overall)
    return None


class Judge:
    """Asks the basins about one reply at a time, on the host."""

    def __init__(
        self, rules: Sequence[Rule], vocabulary: Vocabulary, ends: Sequence[int], near: float = NEAR
    ) -> None:
        self._rules, self._vocabulary, self.ends, self._near = rules, vocabulary, ends, near
        self._acting = [(index, rule) for index, rule in enumerate(rules) if rule.action != "watch"]

    def _tips(
        self, reply: Reply, last: Step | None, coming: int | None, ended: bool
    ) -> Iterator[tuple[int, Rule, Trail, Tip]]:
        """What each basin that acts finds in the steps up to `last`, when `coming` is the next token."""
        steps = path(last) if self._acting else []
        tokens = [step.token for step in steps[1:]] + ([] if coming is None else [coming])
        records = Records.of(steps, len(self._rules))
        for index, rule in self._acting if steps else ():
            trail = reply.trail(records.readings[:, index], tokens, ended, self._vocabulary)
            if tip := rule.basin.judge(trail, rule.threshold) or _whole(rule, trail):
                yield index, rule, trail, tip

    def _ending(self, rule: Rule, tip: Tip, kept: Sequence[int], fallback: str | None = None) -> Ending:
        text = rule.fallback if fallback is None else fallback
        text = rule.fallbacks[tip.kind] if tip.kind and fallback != "" else text
        apart = text[:1].strip() and any(map(self._vocabulary.piece, kept))
        return Ending(rule.name, len(kept), rule.basin.tip, tip.risk, "\n\n" + text if apart else text)

    def first_tip(self, reply: Reply, ended: bool) -> Tip | None:
        """What any basin that acts finds in the reply so far, near misses aside."""
        found = self._tips(reply, reply.last, reply.taken, ended)
        return next((tip for *_, tip in found if not tip.near_miss), None)

    def tipped(self, reply: Reply) -> Ending | None:
        """The end of a reply that has tipped in any basin that acts, for an engine that stops it there."""
        for _, rule, _, tip in self._tips(reply, reply.last, reply.taken, False):
            if not tip.near_miss:
                return self._ending(rule, tip, reply.tokens, "")
        return None

    def block(self, reply: Reply, step: Step, best: int, may_end: bool) -> tuple[int, Ending] | None:
        """The basin that ends a reply whose text cannot be taken back, and what to write from `step`."""
        for index, rule, trail, tip in self._tips(reply, step, best, may_end):
            if not tip.near_miss and (tip.final or rule.action != "steer"):
                if not self.ends:
                    raise TipGuardError(
                        f"The basin {rule.name!r} must end this reply, and the model has no end token. "
                        "Pass `eos_token_id`."
                    )
                ending = self._ending(rule, tip, trail.tokens[:-1])
                return index, ending._replace(
                    tokens=[*self._vocabulary.encode(ending.fallback), self.ends[0]]
                )
        return None

    def _is_near(self, step: Step, index: int) -> bool | None:
        """Whether Eq. 1 has a basin's tip coming near; `None` if it has no forecast."""
        (context,), (readings,) = Records.of([step], len(self._rules))
        if (spins := self._rules[index].basin.spins) is None or not readings[index, TOP] > 0:
            return None
        return nearness(spins, context[index], readings[index, FIRST_EVIDENCE:]) >= self._near

    def _worth_a_retry(self, reply: Reply, index: int, tip: Tip) -> bool:
        """A near miss is often a sound sentence, so the forecast must agree with it."""
        held = reply.held
        assert held is not None and reply.last is not None
        affordable = tip.first >= held.sent and reply.rewinds < held.retries - RESERVE
        steers = self._rules[index].action == "steer"
        return steers and affordable and self._is_near(reply.last, index) is not False

    def sound(self, reply: Reply, hold_back: int | Literal["auto"]) -> int:
        """How many of a held reply's tokens may be sent.

        With "auto", all but the word in progress while every tip is far, and all but its sentence once one is
        near. A basin that withholds has its suspect tokens wait under a fixed `hold_back` too.
        """
        auto, end = hold_back == "auto", reply.length if hold_back == "auto" else reply.length - hold_back
        waiting = [
            (index, rule)
            for index, rule in self._acting
            if auto or {rule.action, rule.basin.action} != {"steer"}
        ]
        if reply.last is None or not waiting:
            return end
        records, last = Records.of([reply.last], len(self._rules)), reply.steps - 1  # which is not yet read
        end = min(end, last - int(records.readings[0, [index for index, _ in waiting], SUSPECT].max()))
        whole = any(rule.action == "rewrite" or rule.basin.holds_sentences for _, rule in waiting)
        if whole or (auto and any(self._is_near(reply.last, index) for index, _ in waiting)):
            end = min(end, self._vocabulary.sentence_start(reply.tokens, last, LONGEST_SENTENCE))
        return self._vocabulary.word_start(reply.tokens, end) if auto else end

    def take_back(self, reply: Reply, ended: bool) -> int | None:
        """Act on a held reply's worst tip, if it has one, and return the position that it is cut at."""
        held = reply.held
        assert held is not None
        found = [
            (rule, trail, tip)
            for index, rule, trail, tip in self._tips(reply, reply.last, reply.taken, ended)
            if not tip.near_miss or self._worth_a_retry(reply, index, tip)
        ]
        if not found:
            return None
        rule, trail, tip = max(found, key=lambda one: (_ends(*one), not one[2].near_miss))
        onset = trail.sentence_start(tip.onset) if rule.action == "rewrite" else tip.onset
        earliest = max(onset, held.sent, reply.steps + 1 - len(reply.history))
        position = next(filter(trail.begins_word, range(earliest, reply.length)), earliest)
        if (
            _ends(rule, trail, tip)
            or tip.first < held.sent
            or reply.rewinds >= held.retries
            or position >= reply.length
        ):
            # A basin that ends a reply under `steer`, or judges by sentences, vouches for the text before.
            vouched = (tip.final and rule.action == "steer") or rule.basin.holds_sentences
            position = max(held.sent, tip.onset) if vouched else held.sent
            ending = self._ending(rule, tip, trail.tokens[:position], held.fallback)
            reply.ending = ending._replace(late=tip.onset < held.sent)
        else:
            # A steered reply that samples only draws again: denied its word, it might state a wrong one.
            rejected = trail.greedy or rule.action == "rewrite"
            _retry(held, rule, position, trail.tokens[position : position + rejected])
        reason = tip.near_miss or rule.basin.tip
        if trail.step and position < len(trail.tokens):
            held.withdrawn.append(Withdrawn(rule.name, reason, position, trail.tokens))
        if tip.first >= held.sent:
            kind: EventKind = "warning" if tip.near_miss else "tip"
            held.taken_back.append(TakenBack(kind, rule.name, position, reason, tip.risk, 0))
        if spans := rule.basin.spans(trail, rule.threshold):
            kept = sum(map(len, self._vocabulary.texts(trail.tokens[:position])))
            held.spans += [replace(one, basin=rule.name, taken_back=True) for one in spans if one.end > kept]
        return position


def _ends(rule: Rule, trail: Trail, tip: Tip) -> bool:
    """Whether the policy gives this tip no second try."""
    if rule.action == "rewrite":
        return trail.greedy and tip.risk < CERTAIN
    return rule.action == "block" or tip.final


def _retry(held: Held, rule: Rule, position: int, rejected: Sequence[int]) -> None:
    held.rejected = {at: tokens for at, tokens in held.rejected.items() if at <= position}
    held.rejected.setdefault(position, []).extend(rejected)
    held.rewrites.append(Action("rewrite", rule.name, position))
    held.firm_until = position + FIRM_SPAN
