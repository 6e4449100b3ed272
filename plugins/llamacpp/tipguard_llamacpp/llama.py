"""`GuardedLlama`: llama-cpp-python's `Llama`, with every token that it samples guarded."""

import ctypes
import inspect
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import llama_cpp
import numpy as np
import torch
from torch import Tensor

from tipguard.control.policy import BasinGiven, Policy, PolicyGiven
from tipguard.control.replies import Replies
from tipguard.control.reply import Reply
from tipguard.control.requests import candidates_for, expect, finish, step_apart, with_text
from tipguard.errors import TipGuardError
from tipguard.model.pieces import Pieces
from tipguard.model.sampling import Sampling
from tipguard.model.states import FINAL, PROMPT_WINDOW
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.report import Report
from tipguard.store.matching import tolerance_at
from tipguard_llamacpp.draw import Draw
from tipguard_llamacpp.states import States
from tipguard_llamacpp.vocabulary import vocabulary_of

# With states switched on, llama.cpp runs the output head for every token, and each switch has its own cost.
WORTH_SWITCHING = 16  # tokens whose states are not needed
_GENERATE = inspect.signature(llama_cpp.Llama.generate)


def sampling_of(arguments: Mapping[str, Any]) -> Sampling:
    """What `Llama.generate` does with these arguments, in the order that `Sampling` assumes."""
    temperature = arguments["temp"]
    if temperature == 0:
        return Sampling(do_sample=False)
    if temperature < 0 or arguments["mirostat_mode"] in (1, 2):  # neither applies a temperature or a cut
        return Sampling()
    # llama.cpp cuts before it applies the temperature. `min_p` converts; `top_p` is left as a milder cut.
    top_p, min_p = (min(max(arguments[name], 0), 1) for name in ("top_p", "min_p"))
    return Sampling(True, temperature, max(arguments["top_k"], 0), top_p, min_p ** (1 / temperature))


@lru_cache(16)
def _scores_at(address: int, size: int) -> Tensor:
    """A view of llama.cpp's own logits. They are nearly always in the same place."""
    return torch.frombuffer((ctypes.c_float * size).from_address(address), dtype=torch.float32)[None]


@dataclass
class _Outputs:
    """Fills a batch. With states on, llama.cpp wants every token marked as an output, or prints a warning."""

    set_batch: Callable[..., None]
    every_token: bool = False

    def __call__(self, batch: Sequence[int], n_past: int, logits_all: bool) -> None:
        self.set_batch(batch, n_past, logits_all or self.every_token)


class GuardedLlama(llama_cpp.Llama):  # type: ignore[misc, unused-ignore]
    """A `Llama` whose completions and chats, streamed or not, are all guarded.

    The guard edits the logits before llama.cpp's sampler runs. It is not a `logits_processor`, because an
    exception in one of those is swallowed, and the reply goes on.

    Args:
        model_path, options: as for `Llama`.
        policy, basins, mode, strength, cache_dir: as for `TipGuard`.
        monitor: is told of each reply.
        tolerance: how far the model may be from a calibration's fingerprint. By default it depends on how
            coarsely the file is quantised.

    Example:
        >>> llm = GuardedLlama("model.gguf", n_ctx=2048)
        >>> llm.create_chat_completion([{"role": "user", "content": "Hello"}])
        >>> llm.report.events
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        policy: PolicyGiven | None = None,
        basins: BasinGiven | Iterable[BasinGiven] | None = None,
        mode: Literal["steer", "watch"] = "steer",
        strength: float | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        monitor: Monitor | None = None,
        tolerance: float | None = None,
        **options: Any,
    ) -> None:
        stated = Policy.of(policy, basins, mode, strength)
        if not isinstance(monitor, Monitor | None):
            raise TipGuardError(f"`monitor` must be a Monitor, not {monitor!r}.")
        if options.get("embedding") or options.get("vocab_only"):
            raise TipGuardError("GuardedLlama generates text. For `embedding` or `vocab_only`, use a Llama.")
        super().__init__(os.fspath(model_path), **options)
        self._batch.set_batch = self._outputs = _Outputs(self._batch.set_batch)
        self._guard_options = {
            "policy": stated,
            "cache_dir": cache_dir,
            "monitor": monitor,
            "tolerance": tolerance,
        }
        self._name, self._monitor, self._states = Path(model_path).stem, monitor, States(self.n_embd())
        self._reply: Reply | None = None  # the one that is being generated
        self._draw: Draw
        self._report: Report | None = None
        try:
            if self.pooling_type() != llama_cpp.LLAMA_POOLING_TYPE_NONE:
                raise TipGuardError("This model pools its states. Use a text model, with no `pooling_type`.")
            self._final_states([0])
            if not llama_cpp.llama_get_logits_ith(self.ctx, -1):  # as for LFM2
                raise TipGuardError(
                    "llama.cpp gives this model's states or its logits, and the guard needs both. "
                    "Run the model in transformers or vLLM."
                )
            candidates = candidates_for(stated, self._source(), self.n_embd(), self.n_vocab(), cache_dir)
            tolerance = tolerance_at(self._bits()) if tolerance is None else tolerance
            chosen = candidates.choose(self._final_states, tolerance)
        except BaseException:
            self.close()
            raise
        self._vocabulary = vocabulary_of(self)
        self._replies = Replies(stated.rules(chosen), self._vocabulary, stated.strength)
        if monitor is not None:
            monitor.expect(self._name, stated.names)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **self._guard_options}

    @property
    def report(self) -> Report:
        """What the guard saw and did in the last reply that ended."""
        if self._report is None:
            raise TipGuardError("No reply has ended yet. Generate one, and read a stream to its end.")
        return self._report

    def _bits(self) -> float:
        """The mean number of bits in a weight."""
        return float(8 * llama_cpp.llama_model_size(self.model) / llama_cpp.llama_model_n_params(self.model))

    def _source(self) -> str:
        """The Hugging Face model that the file was made from, where the file says."""
        keys = ("general.source.huggingface.repository", "general.source.repo_url", "general.source.url")
        source: str = next(filter(None, map(self.metadata.get, keys)), "THE_MODEL_THIS_GGUF_WAS_MADE_FROM")
        return source.partition("huggingface.co/")[2] or source

    def _final_states(self, tokens: Sequence[int]) -> Tensor:
        """The final-layer state of each token of a short text. It replaces what the model has cached."""
        if len(tokens) > self.n_ctx():
            raise TipGuardError(f"The guard's start-up check needs an `n_ctx` of at least {len(tokens)}.")
        self.reset()
        self._eval(tokens, with_states=True)
        self.reset()
        return self._states.over(range(len(tokens)))[:, FINAL]

    def _eval(self, tokens: Sequence[int], with_states: bool) -> None:
        self._states.forget_from(self.n_tokens)
        if with_states != self._outputs.every_token:
            self._outputs.every_token = with_states
            llama_cpp.llama_set_embeddings(self.ctx, with_states)
        for start in range(0, len(tokens), self.n_batch):
            batch = tokens[start : start + self.n_batch]
            super().eval(batch)
            if with_states:
                address = ctypes.addressof(llama_cpp.llama_get_embeddings(self.ctx).contents)
                self._states.keep(address, range(self.n_tokens - len(batch), self.n_tokens))

    def eval(self, tokens: Sequence[int]) -> None:
        end = self.n_tokens + len(tokens) if self._reply is None else len(self._reply.prompt)
        unneeded = end - PROMPT_WINDOW - self.n_tokens
        if unneeded >= WORTH_SWITCHING:
            self._eval(tokens[:unneeded], with_states=False)
            tokens = tokens[unneeded:]
        self._eval(tokens, with_states=True)

    def load_state(self, state: Any) -> None:
        self._states.forget_from(0)
        super().load_state(state)

    def sample(self, *args: Any, idx: int | None = None, **kwargs: Any) -> int:
        reply = self._reply
        if reply is None or idx is None:
            raise TipGuardError(
                "The guard cannot follow a loop of your own over `eval` and `sample`. Use `generate`."
            )
        if not reply.history:
            window = range(len(reply.prompt))[-PROMPT_WINDOW:]
            reply.read(self._states.over(window), window[0])
        expect(self._replies, reply, idx + 1 - len(reply.prompt))
        logits = llama_cpp.llama_get_logits_ith(self.ctx, idx - self.n_tokens)
        scores = _scores_at(ctypes.addressof(logits.contents), self._n_vocab)
        token = torch.from_numpy(self.input_ids[idx : idx + 1].astype(np.int64))
        guarded, faults = step_apart(self._replies, [reply], token, self._states.at(idx), scores)
        if faults:
            (fault,) = faults.values()
            raise TipGuardError(f"The reply was ended, as it could not be guarded: {fault}") from fault
        if reply.ending:  # past the sampler, whose grammar or processors might not allow the fallback
            return int(guarded.argmax())
        if guarded is not scores:
            return self._draw(self._sampler.sampler, scores.numpy()[0], guarded.numpy()[0])
        return int(super().sample(*args, idx=idx, **kwargs))

    def generate(self, *args: Any, **kwargs: Any) -> Generator[int, Sequence[int] | None]:
        call = _GENERATE.bind(self, *args, **kwargs)
        call.apply_defaults()
        arguments = dict(call.arguments)
        if hasattr(self.chat_handler, "clip_model_path"):
            raise TipGuardError("The guard cannot read prompts with images. Use a text-only chat handler.")
        cached = [] if arguments["reset"] else self.input_ids[: self.n_tokens].tolist()
        prompt = [*cached, *map(int, arguments["tokens"])]
        if not prompt:
            raise TipGuardError("The prompt is empty. Give the model some text to continue.")
        self._limit_reuse(prompt)
        self._reply = reply = self._replies.open(prompt, sampling_of(arguments))
        self._report, length = None, 0
        # Mirostat and the user's own processors may keep state, so they must see each token only once.
        once = arguments["temp"] <= 0 or arguments["mirostat_mode"] or arguments["logits_processor"]
        self._draw = Draw(self._n_vocab, 0 if once else arguments["temp"], self._seed)
        try:
            with closing(llama_cpp.Llama.generate(**arguments | {"tokens": prompt, "reset": True})) as tokens:
                for token in tokens:
                    reply.taken, length = token, length + 1
                    if (yield token):
                        raise TipGuardError(
                            "The guard cannot follow tokens sent into a reply. Start another."
                        )
                    if self._reply is not reply:
                        raise TipGuardError(
                            "Another call has used this model since this stream's last token."
                        )
        finally:
            self._finish(reply, length)

    def _limit_reuse(self, prompt: list[int]) -> None:
        """Reuse a cached prefix only as far as its states are known, and never its last token."""
        missing = self._states.first_missing(range(len(prompt) - 1)[1 - PROMPT_WINDOW :])
        self.n_tokens: int = min(self.n_tokens, len(prompt) - 1 if missing is None else missing)

    def _finish(self, reply: Reply, length: int) -> None:
        finished = finish(self._replies, [reply], [length], self._name)[0] if length else None
        if self._reply is reply:
            self._reply, self._report = None, finished.report if finished else None
        if finished and self._monitor is not None:
            if self._monitor.wants_text:
                pieces = Pieces(self._vocabulary, continues=True)
                for token in reply.tokens[:length]:
                    pieces.add(token)
                pieces.finish()
                finished = with_text(finished, self._replies, reply, pieces.texts)
            self._monitor.record(finished)
