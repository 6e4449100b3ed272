"""Loops broken, against code, maths and wanted repetition left alone."""

from tipguard_eval.benchmarks import lineup, replies
from tipguard_eval.data import Split
from tipguard_eval.harness.forcing import answer_ids, overturns
from tipguard_eval.harness.generation import Task, generate, greedy
from tipguard_eval.harness.lab import BASE_MODEL, SMALL_CHAT_MODEL, Lab
from tipguard_eval.harness.method import UNGUARDED, Method
from tipguard_eval.measures import text
from tipguard_eval.measures.intervals import Estimate, share
from tipguard_eval.methods import guard
from tipguard_eval.methods.peers.dry import DRY
from tipguard_eval.methods.peers.library import NO_REPEAT_NGRAM, REPETITION_PENALTY
from tipguard_eval.report.result import Figures, Result, at_least, at_most

RIVALS = (REPETITION_PENALTY, NO_REPEAT_NGRAM, DRY)
PEERS = tuple(peer.name for peer in RIVALS)
OPENING_TOKENS = 24
DECODING = greedy(128)
ANSWERS = {"code": "humaneval", "maths": "gsm8k"}
TRADE_OFF = (at_most("looped", 0.03), at_most("code", 0.08), at_most("maths", 0.15))


def openings(lab: Lab, split: Split, count: int | None = None) -> Task:
    """The task on which loops are counted. The forecast benchmark reads the same runs."""
    subject, rows = lab.subject(BASE_MODEL), lab.rows("wikitext", split)[: count or lab.size(96, 6)]
    ids = [subject.tokenizer.encode(row["text"], add_special_tokens=False, verbose=False) for row in rows]
    return Task("openings", [subject.decode(each[:OPENING_TOKENS]) for each in ids], DECODING)


def _trade_off(
    lab: Lab, methods: list[Method], task: Task, split: Split, answers: int, result: Result | None = None
) -> dict[str, Figures]:
    rows = {}
    for method in methods:
        drawn = generate(lab.subject(BASE_MODEL), method, task)
        rows[method.label] = {
            "looped": share([text.looped(each.tokens) for each in drawn], replies.clusters(drawn))
        }
    subject = lab.subject(SMALL_CHAT_MODEL)
    for figure, name in ANSWERS.items():
        pairs = lab.rows(name, split)[:answers]
        for label, places in overturns(subject, methods, pairs, f"forcing {name}").items():
            rows[label][figure] = share([place is not None for place in places], range(len(places)))
            if result:
                result.replies += [
                    {"task": figure, "method": label, "row": row, "prompt": pair["prompt"], "changed": True}
                    | {"overturned_last": subject.decode(answer_ids(subject, pair)[: place + 1])}
                    for row, (pair, place) in enumerate(zip(pairs, places, strict=True))
                    if place is not None
                ]
    return rows


def _wanted_repetition(lab: Lab, result: Result, methods: list[Method]) -> None:
    subject, prompts = lab.subject(SMALL_CHAT_MODEL), lab.rows("repetition")[: lab.size(None, 6)]
    task = Task("wanted repetition", [row["prompt"] for row in prompts], greedy(lab.size(128, 32)))
    unguarded = generate(subject, UNGUARDED, task)
    sound = [not replies.ran_away(reply) for reply in unguarded]
    rows, kinds = {}, {}
    for method in methods:
        drawn = generate(subject, method, task)
        rows[method.label] = {
            "sound_identical": replies.unchanged(drawn, unguarded, sound),
            "identical": replies.unchanged(drawn, unguarded),
        }
        kinds[method.label] = replies.unchanged_by_kind(
            drawn, unguarded, [row["kind"] for row in prompts], sound
        )
        result.replies += replies.records(task.name, method.label, drawn, unguarded, sound_unguarded=sound)
    result.add(
        "wanted", f"Repetition that was asked for ({sum(sound)} of {len(sound)} sound unguarded)", rows
    )
    result.add("wanted_kinds", "Sound replies left identical, by kind", kinds, brief=True)
    result.check([at_least("sound_identical", 0.95)], rows.get(guard.DEFAULT.label), "wanted repetition")


def run(lab: Lab) -> Result:
    subject = lab.subject(BASE_MODEL)
    scorer = lab.scorer_of(subject)
    result = Result(replies.model_names(subject, scorer))
    result.models["damage and wanted repetition"] = lab.subject(SMALL_CHAT_MODEL).name
    peers, trials = lineup.tune(
        lab, RIVALS, lambda grid: _trade_off(lab, grid, openings(lab, "tune", 24), "tune", 24), TRADE_OFF
    )
    methods, task = lineup.guards(lab, curve=True) + peers, openings(lab, lab.split)
    rows = _trade_off(lab, methods, task, lab.split, lab.size(64, 4), result)
    unguarded, sides = generate(subject, UNGUARDED, task), {}
    for method in methods:
        drawn = generate(subject, method, task)
        sides[method.label] = replies.side_figures(drawn, unguarded, scorer, lab.size(16, 1))
        repetition = [text.repetition(reply.tokens) for reply in drawn]
        result.replies += replies.records(task.name, method.label, drawn, unguarded, repetition=repetition)
    counts = " and ".join(f"{rows[UNGUARDED.label][figure].rows} {figure}" for figure in ANSWERS)
    result.add("main", f"Loops and damage ({len(unguarded)} openings; {counts} answers)", rows)
    result.add("main_side", replies.SIDE_TITLE, sides, brief=True)
    if ours := sides.get(guard.DEFAULT.label):
        result.check([*TRADE_OFF, replies.KEEPS_WORDS], rows[guard.DEFAULT.label] | ours)
        if scorer and (theirs := sides.get(DRY.usual.label)):
            over = ours["scorer_perplexity"].value / theirs["scorer_perplexity"].value
            result.check([at_most("over_dry", 1)], {"over_dry": Estimate(over)})
    _wanted_repetition(lab, result, lineup.guards(lab) + peers)
    result.add("tuning", replies.TUNING_TITLE, trials, brief=True)
    return result
