"""`TipGuard`, the logits processor, for both of vLLM's interfaces."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from tipguard_vllm.runners import owner_of
from tipguard_vllm.settings import check_supported
from tipguard_vllm.worker import WorkerGuard

_INTERFACES = [LogitsProcessor]
with suppress(ImportError):  # V1 went with vLLM 0.34
    from vllm.v1.sample.logits_processor import LogitsProcessor as V1LogitsProcessor

    _INTERFACES.append(V1LogitsProcessor)


class TipGuard(*_INTERFACES):  # type: ignore[misc]
    """Guards every request of the engine.

    Both interfaces name requests by a row or slot, which a preempted one loses, and neither passes states.
    So the guard follows the model runner, by request id, and this class only hands it the logits.
    """

    def __init__(self, vllm_config: Any, *_: object) -> None:
        check_supported(vllm_config)
        self.guard = WorkerGuard(vllm_config, owner_of("sample_tokens"))

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        # vLLM's beam search asks so for each token, and then picks from the raw log-probabilities.
        if sampling_params.max_tokens == 1 and sampling_params.logprobs and not sampling_params.detokenize:
            raise ValueError(
                "TipGuard cannot guard vLLM's beam search. Use greedy decoding or sampling. "
                "If this request only reads log-probabilities, set detokenize=True."
            )

    def apply(self, logits: Tensor, ctx: object = None) -> Tensor:
        return self.guard.apply(logits)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: object) -> None:
        """V1's news of the batch, which the guard has from the runner."""
