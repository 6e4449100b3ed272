"""vLLM's scheduler, with what a logits processor cannot do from inside a worker.

It runs the start-up check, keeps the prefix cache from hiding the states that the guard needs, and ends a
request that could not be guarded.
"""

import os
from typing import Any

from vllm import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from tipguard.errors import TipGuardError
from tipguard.model.states import PROMPT_WINDOW
from tipguard_vllm.messages import ENDINGS
from tipguard_vllm.runners import owner_of
from tipguard_vllm.settings import BOTH_FLAGS, Settings, check_supported
from tipguard_vllm.startup import probes_of


class GuardedScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._endings: dict[str, tuple[int, int | None]] = {}
        coordinator = self.kv_cache_manager.coordinator
        find = coordinator.find_longest_cache_hit

        def spare_the_window(hashes: Any, longest: int, *args: Any, **kwargs: Any) -> Any:
            return find(hashes, max(0, longest + 1 - PROMPT_WINDOW), *args, **kwargs)

        coordinator.find_longest_cache_hit = spare_the_window

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = request.output_token_ids
        self._endings[request.request_id] = len(tokens), tokens[-1] if len(tokens) else None
        return super()._free_request(request, *args, **kwargs)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduled = super().schedule(*args, **kwargs)
        if self._endings:
            setattr(scheduled, ENDINGS, self._endings)
            self._endings = {}
        return scheduled

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Requests that failed end first, so that the token sampled for them is never sent."""
        reasons = getattr(model_runner_output, "reasons", {})
        ended = self.finish_requests(list(reasons), RequestStatus.FINISHED_ERROR) if reasons else []
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if blocked := getattr(model_runner_output, "blocked", {}):
            for output in (output for client in outputs.values() for output in client.outputs):
                if output.finished and output.request_id in blocked:
                    output.stop_reason = f"TipGuard blocked: {blocked[output.request_id]}"
        for request in ended:
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(
                EngineCoreOutput(
                    request.request_id,
                    [],
                    finish_reason=request.get_finished_reason(),
                    stop_reason=f"TipGuard: {reasons[request.request_id]}",
                    events=request.take_events(),
                    trace_headers=request.trace_headers,
                )
            )
        return outputs


class GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def _run_probe(scheduler: Any, executor: Any, id_: str, probe: tuple[int, ...], block: int) -> None:
    """Send one probe the way of any request, and raise unless the worker's guard vouches for it."""

    def unique_hashes(request: Any) -> list[bytes]:
        """The engine has no hasher yet, and a probe must share no block of the prefix cache."""
        return [os.urandom(32) for _ in range(len(request.block_hashes), request.num_tokens // block)]

    params = SamplingParams(temperature=0, seed=0, max_tokens=1)
    scheduler.add_request(Request(id_, list(probe), params, None, block_hasher=unique_hashes))
    reasons: dict[str, str] = {}
    while scheduler.has_requests():
        scheduled = scheduler.schedule()
        output = executor.execute_model(scheduled, non_block=True).result()
        if output is None:
            output = executor.sample_tokens(None, non_block=True).result()
        reasons |= getattr(output, "reasons", {})
        scheduler.update_from_output(scheduled, output)
    if reason := reasons.get(id_, f"The engine never called TipGuard's logits processor. {BOTH_FLAGS}"):
        raise TipGuardError(reason)


def build(**arguments: Any) -> GuardedScheduler:
    """What `--scheduler-cls` names. The engine calls it last as it starts, with its workers ready."""
    config = arguments["vllm_config"]
    check_supported(config)
    kind = GuardedAsyncScheduler if config.scheduler_config.async_scheduling else GuardedScheduler
    scheduler, executor = kind(**arguments), owner_of("model_executor").model_executor
    for id_, probe in probes_of(Settings.of(config).candidates(config)).items():
        if len(probe) >= config.model_config.max_model_len:
            raise TipGuardError(f"TipGuard's start-up check needs a --max-model-len over {len(probe)}.")
        _run_probe(scheduler, executor, id_, probe, arguments["hash_block_size"])
    return scheduler
