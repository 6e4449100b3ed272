"""The guard inside a vLLM worker: it follows the model runner's steps and feeds them to `Replies`."""

import logging
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from vllm.distributed import get_pp_group, get_tp_group

from tipguard.control.replies import Replies
from tipguard.control.reply import Reply
from tipguard.control.requests import expect, finish, step_apart
from tipguard.errors import TipGuardError
from tipguard.model.sampling import Sampling
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.monitor import Monitor
from tipguard_vllm.messages import ENDINGS, with_verdicts
from tipguard_vllm.runners import Pass, read_pass
from tipguard_vllm.settings import Settings
from tipguard_vllm.startup import StartupCheck

NOT_CALLED = "The engine sampled without calling TipGuard's logits processor."
REACH = 16  # tokens; a preempted request chooses again those of its steps that were still under way

type Told = dict[str, tuple[int, int | None]]  # by id, a finished request's length and last token

logger = logging.getLogger("vllm.tipguard")


def _sampling(params: Any) -> Sampling:
    return Sampling(
        params.temperature > 0, params.temperature, max(params.top_k, 0), params.top_p, params.min_p
    )


def _vocabulary(model: Any) -> Vocabulary:
    """The tokenizer as calibration loads it, with every token on which vLLM ends a reply."""
    tokenizer = AutoTokenizer.from_pretrained(
        model.tokenizer, revision=model.tokenizer_revision, trust_remote_code=model.trust_remote_code
    )
    vocabulary = Vocabulary.of(tokenizer, model.get_vocab_size())
    more = model.try_get_generation_config().get("eos_token_id")
    vocabulary.ends = [*vocabulary.ends, *([more] if isinstance(more, int) else more or ())]
    return vocabulary


def _report(replies: Replies, monitor: Monitor, model: str, ended: dict[str, Reply], told: Told) -> None:
    ended, lengths = {id_: reply for id_, reply in ended.items() if reply.steps}, []
    for id_, reply in ended.items():
        length, last = told.get(id_, (reply.steps, None))
        reply.taken = last if length == reply.steps else None
        lengths.append(length)
    for id_, finished in zip(ended, finish(replies, list(ended.values()), lengths, model), strict=True):
        monitor.record(replace(finished, id=id_))


class WorkerGuard:
    """Wraps two methods of one model runner. Nothing here may raise in a step: that would kill the engine."""

    def __init__(self, config: Any, runner: Any) -> None:
        self._settings, self._runner = Settings.of(config), runner
        self._model = str(config.model_config.served_model_name)
        self._check = StartupCheck(self._settings.candidates(config), self._settings.tolerance_for(config))
        # With tensor parallelism every rank samples, and one reports.
        reports = get_tp_group().is_first_rank and get_pp_group().is_last_rank
        self._monitor = Monitor(self._settings.log) if reports else None
        self._vocabulary = _vocabulary(config.model_config)
        self._replies: Replies | None = None  # until the start-up check has passed
        self._requests: dict[str, Reply] = {}
        self._failed: dict[str, str] = {}  # why, until the scheduler has ended them
        self._scheduled: Any = None
        self._pass: Pass | None = None  # from the model's pass until the guard has seen its logits
        self._verdicts: dict[str, str] = {}  # of this step
        if get_pp_group().is_last_rank:
            runner.execute_model = partial(self._execute_model, runner.execute_model)
            runner.sample_tokens = partial(self._sample_tokens, runner.sample_tokens)

    def _execute_model(self, execute_model: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._scheduled = scheduler_output
        if self._replies is not None:
            told = getattr(scheduler_output, ENDINGS, {})
            self._finish(self._replies, scheduler_output.finished_req_ids, told)
            for new in scheduler_output.scheduled_new_reqs:
                try:
                    self._admit(self._replies, new)
                except Exception as error:
                    self._fail(new.req_id, error)
        return execute_model(scheduler_output, *args, **kwargs)

    def _finish(self, replies: Replies, ids: set[str], told: Told) -> None:
        for id_ in ids:
            self._failed.pop(id_, None)
        ended = {id_: self._requests.pop(id_) for id_ in ids if id_ in self._requests}
        if ended and self._monitor is not None:
            try:
                _report(replies, self._monitor, self._model, ended, told)
            except Exception:
                logger.exception("TipGuard could not report %d finished replies.", len(ended))

    def _admit(self, replies: Replies, new: Any) -> None:
        if new.lora_request is not None:
            raise TipGuardError(
                "The guard is calibrated for the base model, not for a LoRA adapter. Merge the adapter, "
                "calibrate the merged model, and serve that."
            )
        if new.prompt_embeds is not None:
            raise TipGuardError("The guard needs the prompt's tokens. Send text or ids, not embeddings.")
        if new.mm_features:
            raise TipGuardError("The guard is calibrated on text. Send no images, audio or video.")
        if (known := self._requests.get(new.req_id)) is not None:
            if len(known.prompt) == len(new.prompt_token_ids):  # V2 sends a preempted request as a new one
                return
            raise TipGuardError("The guard cannot follow a prompt that arrives in parts. Send it whole.")
        self._requests[new.req_id] = replies.open(
            new.prompt_token_ids, _sampling(new.sampling_params), reach=REACH
        )

    def _fail(self, id_: str, error: Exception) -> None:
        if id_ not in self._failed:
            foreseen = isinstance(error, TipGuardError)
            self._failed[id_] = str(error) if foreseen else f"The guard failed with {type(error).__name__}."
            logger.error("TipGuard ends request %s: %s", id_, error, exc_info=None if foreseen else error)

    def _sample_tokens(self, sample_tokens: Any, *args: Any, **kwargs: Any) -> Any:
        ids, self._verdicts = list(self._scheduled.num_scheduled_tokens), {}
        try:
            self._pass = read_pass(self._runner, self._scheduled)
        except Exception as error:
            for id_ in ids:
                self._fail(id_, error)
        output = sample_tokens(*args, **kwargs)
        if self._pass is not None and self._replies is not None:
            for id_ in ids:
                self._fail(id_, TipGuardError(NOT_CALLED))
        self._pass = None
        verdicts = self._verdicts | {id_: why for id_, why in self._failed.items() if id_ in ids}
        blocked = {id_: one.ending.basin for id_ in ids if (one := self._requests.get(id_)) and one.ending}
        return with_verdicts(output, verdicts, blocked) if verdicts or blocked else output

    def apply(self, logits: Tensor) -> Tensor:
        """The logits to sample from. Where the guard failed, the scheduler throws the sample away."""
        latest, self._pass = self._pass, None
        if latest is None:  # a dummy run, or a pass whose requests have all failed
            return logits
        try:
            if self._replies is not None:
                return self._guard(self._replies, latest, logits)
            if self._check.concerns(latest):
                self._probe(latest, logits)
        except Exception as error:
            for id_ in latest.ids:
                self._fail(id_, error)
        return logits

    def _probe(self, latest: Pass, logits: Tensor) -> None:
        basins = self._check.follow(latest, logits, self._runner.model.compute_logits)
        if latest.choosing[0]:
            self._verdicts[latest.ids[0]] = ""
        if basins is not None:
            policy = self._settings.policy
            rules = policy.rules([basin.to(logits.device) for basin in basins])
            self._replies = Replies(rules, self._vocabulary, policy.strength)
            if self._monitor is not None:
                self._monitor.expect(self._model, policy.names)
                # An engine in its caller's own process tells the worker of an ending only at its next step.
                weakref.finalize(self, _report, self._replies, self._monitor, self._model, self._requests, {})

    def _choosing(self, replies: Replies, latest: Pass, row: int) -> Reply | None:
        """The reply whose next token is chosen from this row, if any is."""
        if (id_ := latest.ids[row]) in self._failed:
            return None
        try:
            reply = self._requests[id_]
            if not reply.history:
                reply.read(latest.states_of(row)[:, None], latest.positions[row])
            if latest.choosing[row]:
                expect(replies, reply, latest.end_of(row) - len(reply.prompt))
                return reply
        except Exception as error:
            self._fail(id_, error)
        return None

    def _guard(self, replies: Replies, latest: Pass, logits: Tensor) -> Tensor:
        rows = [self._choosing(replies, latest, row) for row in range(len(logits))]
        tokens, states = latest.last()
        final = states[:, None].to(
            torch.float32, copy=True
        )  # a basin may keep it, and vLLM reuses its memory
        logits, faults = step_apart(replies, rows, tokens, final, logits)
        for row, error in faults.items():
            self._fail(latest.ids[row], error)
        return logits
