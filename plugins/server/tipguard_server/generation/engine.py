"""Runs jobs on the guarded model. The guard decides everything; this passes on what it releases."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tipguard.control.policy import Policy
from tipguard.errors import TipGuardError
from tipguard.files import cache_root
from tipguard.hf.calibration.profile import Prepared, prepare
from tipguard.hf.forward.running import context_limit, input_device
from tipguard.hf.loading import Model, Tokenizer
from tipguard.hf.paged.batcher import Batcher, OneAtATime
from tipguard.hf.stream.writing import FinishReason
from tipguard_server.errors import server_fault
from tipguard_server.generation.checking import Checker
from tipguard_server.generation.delivery import Delivery
from tipguard_server.generation.jobs import Job
from tipguard_server.generation.prompts import Encoder
from tipguard_server.settings import Settings
from tipguard_server.telemetry import ServerMonitor

CACHED_REQUESTS = 2  # of the greatest length, that the cache holds on a CPU
TEND_SECONDS = 0.1

logger = logging.getLogger("tipguard.server")


def _writers(prepared: Prepared, settings: Settings) -> tuple[Batcher | OneAtATime, int]:
    """What writes the replies, and how many at once."""
    longest = min(settings.max_prompt_tokens + settings.max_new_tokens, context_limit(prepared.model))
    if (tokens := settings.cache_tokens) is not None and tokens <= longest:
        raise TipGuardError(f"--cache-tokens must be over {longest}, the longest prompt with its reply.")
    if input_device(prepared.model).type == "cpu":
        # Grouped heads need no copies of their keys here, and the cache would take most of the memory.
        os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
        tokens = tokens or max(
            CACHED_REQUESTS * longest, settings.max_batch * min(longest, settings.max_new_tokens // 2)
        )
    try:
        return Batcher(prepared, settings.max_batch, tokens), settings.max_batch
    except TipGuardError as error:
        logger.warning("This model cannot be batched, so replies are written one at a time. %s", error)
        return OneAtATime(), 1


class Engine:
    """Making one loads the model and calibrates the guard, unless the calibration is cached."""

    def __init__(
        self, load: Callable[[], tuple[Model, Tokenizer]], settings: Settings, monitor: ServerMonitor
    ) -> None:
        policy = Policy.extended(settings.policy, settings.basins, settings.mode, settings.strength)
        self._prepared, self._monitor = prepare(*load(), policy, cache_root()), monitor
        self.actions, self.jobs = policy.actions, set[Job]()
        self.mode = "watch" if set(self.actions.values()) == {"watch"} else "steer"
        self.encode, self.check = Encoder(self._prepared, settings), Checker(self._prepared, settings)
        monitor.expect(settings.name, policy.names)
        self._writers, self.at_once = _writers(self._prepared, settings)

    def start(self, job: Job) -> None:
        """From any thread, for one of `jobs`."""
        try:
            deliveries = [Delivery(self._prepared, job, index) for index in range(len(job.choices))]
        except Exception:
            self.jobs.discard(job)
            raise
        for index, delivery in enumerate(deliveries):
            self._writers.add(delivery.writing, partial(self._done, job, index, delivery))

    def _done(self, job: Job, index: int, delivery: Delivery, outcome: FinishReason | Exception) -> None:
        try:
            if entry := delivery.writing.finished(self._monitor.wants_text):
                self._monitor.record(replace(entry, id=job.id + f"-{index}" * (len(job.choices) > 1)))
            if isinstance(outcome, Exception):
                raise outcome
            if outcome != "closed":
                delivery.finish(outcome, self.mode)
        except Exception:
            self._monitor.failures.inc()
            logger.exception("Request %s failed.", job.id)
            job.post(server_fault())
        job.ended += 1
        if job.ended == len(job.choices):
            self.jobs.discard(job)
            job.post(None)

    def run(self, stopped: Callable[[], bool]) -> None:
        try:
            while not stopped():
                self._writers.tend(TEND_SECONDS)
        finally:
            for job in list(self.jobs):
                job.cancelled = True
            self._writers.close()
