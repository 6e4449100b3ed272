"""What a thread holds of the guarded call that it is in."""

from time import perf_counter

from torch import Tensor

from tipguard.basins.sampling import Sampling
from tipguard.hf.account import Account
from tipguard.hf.cache import Known
from tipguard.hf.call import Call
from tipguard.hf.caller import Caller, Method
from tipguard.hf.feed import Feed
from tipguard.hf.loading import Model
from tipguard.hf.setup import Setup


class Session:
    """Ties a `Call` to the loop that makes it, the tap that feeds it and those who listen to it."""

    def __init__(
        self,
        setup: Setup,
        caller: Caller,
        model: Model,
        known: Known,
        sampling: Sampling,
        ids: Tensor,
        scores: Tensor,
    ) -> None:
        self.tokenizer = known.tokenizer
        self._setup, self._identity, self._feed = setup, caller.identity(), Feed(model)
        prompt, states = self._feed.begin(caller, model, ids)
        controller = setup.controller(known, sampling, scores.device)
        rows = controller.start(prompt, states.to(scores.device))
        self.call = Call(controller, caller.method, ids, rows, caller.layout())
        self._parents: Tensor | None = None  # of the coming step's rows, where they may change places
        self._begun = False
        self._account = None
        if setup.monitor is not None:
            self._account = Account(setup.monitor, self.call, model.name_or_path, known.tokenizer, prompt)
            self._account.follow(caller, self)

    def is_run_by(self, caller: Caller) -> bool:
        """Whether `caller` is the loop of `generate` that makes this call."""
        return caller.method is not Method.CUSTOM and self._identity is caller.identity()

    def takes(self, caller: Caller, ids: Tensor) -> bool:
        """Whether the step after `ids` belongs to this call. Ask before each step but the first."""
        by_hand = caller.method is self.call.method is Method.CUSTOM
        if not (by_hand or self.is_run_by(caller)):
            return False
        if by_hand or caller.method is Method.BEAMS:
            self._parents = self.call.parents(ids)
        return not by_hand or self._parents is not None

    def step(self, caller: Caller, ids: Tensor, scores: Tensor, since: float) -> Tensor:
        """Guard the token after `ids`. The guard has been at work `since` that time, if it is monitored."""
        new_pass = not self._begun or self._feed.fresh
        state = self._feed.last(caller, ids).to(scores.device) if self._begun else None
        scores = self.call.step(ids, state, self._parents, scores, caller.live, new_pass)
        self._begun = True
        events = [] if self._setup.on_event is None else self.call.new_events()
        if self._account is not None:
            self._account.seconds += perf_counter() - since
        self._setup.announce(events)
        return scores
