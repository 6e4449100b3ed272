"""The guard inside a vLLM worker: it follows the model runner's steps and feeds them to a `Pool`."""

import logging
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from tipguard.control.pool import Ending, Pool, Request
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group

from tipguard.control.step import steering_strength
from tipguard.errors import TipGuardError
from tipguard.model.sampling import Sampling
from tipguard.monitor.monitor import Monitor
from tipguard_vllm.messages import ENDINGS, with_verdicts
from tipguard_vllm.runners import Pass, read_pass
from tipguard_vllm.settings import Settings
from tipguard_vllm.startup import StartupCheck

NOT_CALLED = "The engine sampled without calling TipGuard's logits processor."

logger = logging.getLogger("vllm.tipguard")


def _sampling(params: Any) -> Sampling:
    return Sampling(
        params.temperature > 0, params.temperature, max(params.top_k, 0), params.top_p, params.min_p
    )


def _report(pool: Pool, monitor: Monitor | None, endings: dict[str, Ending]) -> None:
    for id_, reply in zip(endings, pool.finish(list(endings.values())), strict=True):
        if reply is not None and monitor is not None:
            monitor.record(replace(reply, id=id_))


def _report_the_rest(pool: Pool, monitor: Monitor | None, requests: dict[str, Request]) -> None:
    """An engine in its caller's own process tells the worker of an ending only at its next step."""
    _report(pool, monitor, {id_: Ending(one, len(one.places)) for id_, one in requests.items()})


class WorkerGuard:
    """Wraps two methods of one model runner. Nothing here may raise in a step: that would kill the engine."""

    def __init__(self, config: Any, runner: Any) -> None:
        self._settings, self._runner = Settings.of(config), runner
        self._model = str(config.model_config.served_model_name)
        self._check = StartupCheck(self._settings.candidates(config), self._settings.tolerance_for(config))
        # With tensor parallelism every rank samples, and one reports.
        reports = get_tp_group().is_first_rank and get_pp_group().is_last_rank
        self._monitor = Monitor(self._settings.log) if reports else None
        self._pool: Pool | None = None  # until the start-up check has passed
        self._requests: dict[str, Request] = {}
        self._failed: dict[str, str] = {}  # why, until the scheduler has ended them
        self._scheduled: Any = None
        self._pass: Pass | None = None  # from the model's pass until the guard has seen its logits
        self._verdicts: dict[str, str] = {}  # of this step
        if get_pp_group().is_last_rank:
            runner.execute_model = partial(self._execute_model, runner.execute_model)
            runner.sample_tokens = partial(self._sample_tokens, runner.sample_tokens)

    def _execute_model(self, execute_model: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._scheduled = scheduler_output
        if self._pool is not None:
            self._finish(
                self._pool, scheduler_output.finished_req_ids, getattr(scheduler_output, ENDINGS, {})
            )
            for new in scheduler_output.scheduled_new_reqs:
                try:
                    self._admit(self._pool, new)
                except Exception as error:
                    self._fail(new.req_id, error)
        return execute_model(scheduler_output, *args, **kwargs)

    def _finish(self, pool: Pool, ids: set[str], told: dict[str, tuple[int, int | None]]) -> None:
        endings = {}
        for id_ in ids:
            self._failed.pop(id_, None)
            if (request := self._requests.pop(id_, None)) is not None:
                endings[id_] = Ending(request, *told.get(id_, (len(request.places), None)))
        try:
            _report(pool, self._monitor, endings)
        except Exception:
            logger.exception("TipGuard could not report %d finished replies.", len(endings))

    def _admit(self, pool: Pool, new: Any) -> None:
        if new.lora_request is not None:
            raise TipGuardError(
                "The guard is calibrated for the base model, not for a LoRA adapter. Merge the adapter, "
                "calibrate the merged model, and serve that."
            )
        if new.prompt_embeds is not None:
            raise TipGuardError("The guard needs the prompt's tokens. Send text or ids, not embeddings.")
        if (known := self._requests.get(new.req_id)) is not None:
            if len(known.prompt) == len(new.prompt_token_ids):  # V2 sends a preempted request as a new one
                return
            raise TipGuardError("The guard cannot follow a prompt that arrives in parts. Send it whole.")
        self._requests[new.req_id] = pool.request(new.prompt_token_ids, _sampling(new.sampling_params))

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
        if self._pass is not None and self._pool is not None:
            for id_ in ids:
                self._fail(id_, TipGuardError(NOT_CALLED))
        self._pass = None
        verdicts = self._verdicts | {id_: why for id_, why in self._failed.items() if id_ in ids}
        return with_verdicts(output, verdicts) if verdicts else output

    def apply(self, logits: Tensor) -> Tensor:
        """The logits to sample from. Where the guard failed, the scheduler throws the sample away."""
        latest, self._pass = self._pass, None
        if latest is None:  # a dummy run, or a pass whose requests have all failed
            return logits
        try:
            if self._pool is not None:
                return self._guard(self._pool, latest, logits)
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
            strength = steering_strength(self._settings.mode, self._settings.strength)
            self._pool = Pool([basin.to(logits.device) for basin in basins], strength, self._model)
            if self._monitor is not None:
                self._monitor.expect(self._model, self._pool.names)
            weakref.finalize(self, _report_the_rest, self._pool, self._monitor, self._requests)

    def _choosing(self, latest: Pass, row: int) -> Request | None:
        """The request whose next token is chosen from this row, if any is."""
        if (id_ := latest.ids[row]) in self._failed:
            return None
        try:
            request = self._requests[id_]
            if request.rows is None:
                request.read(latest.states_of(row), latest.positions[row])
            if latest.choosing[row]:
                request.expect(latest.end_of(row) - len(request.prompt))
                return request
        except Exception as error:
            self._fail(id_, error)
        return None

    def _guard(self, pool: Pool, latest: Pass, logits: Tensor) -> Tensor:
        requests = [self._choosing(latest, row) for row in range(len(logits))]
        logits, faults = pool.step(requests, *latest.last(), logits)
        for row, error in faults.items():
            self._fail(latest.ids[row], error)
        return logits
