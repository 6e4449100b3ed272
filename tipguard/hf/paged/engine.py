"""Reading the steps of a continuous batching manager.

transformers has no public way to put a processor there, or to tell it whose rows it sees. This is the only
module that knows those private names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig

from tipguard.control.reply import Reply
from tipguard.errors import TipGuardError
from tipguard.hf.forward.tap import NO_STATES, Tapped, attach
from tipguard.model.states import PROMPT_WINDOW

type Manager = Any


class Fed(NamedTuple):
    """One request's share of a forward pass."""

    id: str
    request: Any  # its `RequestState`
    place: slice  # among the pass's positions
    end: int  # how many of its tokens have now been read
    chooses: bool  # false in the middle of a long prompt


class PagedPass(NamedTuple):
    """The rows of the scores are those of `choosing`, and then some that mean nothing."""

    fed: list[Fed]
    choosing: list[Fed]
    tokens: Tensor  # the last of each that chooses
    tapped: Tapped

    def last_states(self) -> Tensor:
        return self.tapped.states([one.place.stop - 1 for one in self.choosing])[0]

    def show(self, fed: Fed, reply: Reply) -> None:
        """Give a reply that has not begun the states of its prompt."""
        if not reply.history:
            states = self.tapped.states(fed.place)[0]
            reply.read(states, fed.end - len(states))


def stepwise(config: ContinuousBatchingConfig | None) -> ContinuousBatchingConfig:
    """`config` with what would hide a step from the guard turned off. If it asks for that, raise."""
    config = config or ContinuousBatchingConfig()
    hiding = {
        "use_cuda_graph": config.use_cuda_graph and any(config.cuda_graph_booleans),
        "use_async_batching": config.use_async_batching,
        "default_compile_level": config.default_compile_level,
        "varlen_compile_config": config.varlen_compile_config,
        "decode_compile_config": config.decode_compile_config,
    }
    for name in filter(hiding.get, hiding):
        raise TipGuardError(
            f"TipGuard cannot see the steps of continuous batching with `{name}`. Turn it off."
        )
    return replace(config, use_cuda_graph=False, use_async_batching=False)


def _latest(manager: Manager, tapped: Tapped | None, tokens: Tensor) -> PagedPass:
    fed, start = [], 0
    for one in manager.batch_processor.inputs_and_outputs.requests_in_batch:
        place = slice(start, start := start + one.query_length)
        fed.append(Fed(one.state.request_id, one.state, place, one.state.position_offset, one.has_new_token))
    if tapped is None or tapped.final.shape[:2] != (1, start):
        raise TipGuardError(NO_STATES)
    choosing = [one for one in fed if one.chooses]
    return PagedPass(fed, choosing, tokens[: len(choosing)].long(), tapped)


@contextmanager
def guarding(
    manager: Manager, step: Callable[[PagedPass, Tensor], None], begun: Callable[[str], bool]
) -> Iterator[None]:
    """Have `step` see each pass of a manager that is warmed up, and change its scores in place.

    Shared blocks would hide the states of a prompt's end, which are read anew unless the reply has `begun`.
    """
    stepwise(manager.continuous_batching_config)
    tap, processors, cache = attach(manager.model), manager.logit_processor, manager.batch_processor.cache
    search = cache.search_prefix_match

    def process(tokens: Tensor, scores: Tensor) -> Tensor:
        tapped, tap.latest = tap.latest, None
        latest = _latest(manager, tapped, tokens)
        step(latest, scores[: len(latest.choosing)])
        return scores

    cache.search_prefix_match = lambda id_, ids: search(id_, ids[: -1 if begun(id_) else -PROMPT_WINDOW])
    processors.logits_processor.insert(0, process)
    processors.do_processing = True
    try:
        yield
    finally:
        processors.logits_processor.remove(process)
        del cache.search_prefix_match


def favour_short_prompts(manager: Manager) -> None:
    """The scheduler gives a step's spare room to the oldest prompt, and a long one would stall the rest."""
    scheduler = manager.batch_processor.scheduler
    schedule = scheduler._process_candidates
    scheduler._process_candidates = lambda requests, *rest: schedule(
        sorted(requests, key=lambda one: len(one.remaining_prefill_tokens)), *rest
    )


def step_lightly(manager: Manager) -> None:
    """The manager turns gradients off, and still has torch count each tensor's versions."""
    manager._generation_step = torch.inference_mode()(manager._generation_step)


def end_request(manager: Manager, id_: str) -> None:
    """A full cache shuts new requests out until one finishes, which a cancelled one does not count as."""
    manager.cancel_request(id_)
    if manager.batch_processor is not None:
        manager.batch_processor.scheduler.block_new_requests = False


def request_ids(manager: Manager, prompts: int) -> list[str]:
    """Those of the replies to the next prompts, in the order in which `generate_batch` returns them."""
    ids = [f"req_{manager._request_counter + index}" for index in range(prompts)]
    return [one for id_ in ids for one in (*children(id_, manager.num_return_sequences - 1), id_)]


def children(id_: str, count: int) -> list[str]:
    """The requests that are forked from one, just before its prompt's last token."""
    return [f"{id_}__child#{index}" for index in range(count)]
