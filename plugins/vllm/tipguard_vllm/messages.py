"""What the scheduler and the worker tell each other. They may be in different processes."""

from dataclasses import dataclass, field, fields
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

PROBE = "tipguard-probe-"  # begins the id of each request of the start-up check
ENDINGS = "tipguard_endings"  # on a `SchedulerOutput`: each finished request's length and last token


@dataclass
class Verdicts(ModelRunnerOutput):  # type: ignore[misc]
    """A step's output, and by request id, why the request must end. A sound probe has an empty reason."""

    reasons: dict[str, str] = field(default_factory=dict)
    blocked: dict[str, str] = field(default_factory=dict)  # the basin, for each that is writing its fallback


def with_verdicts(output: Any, reasons: dict[str, str], blocked: dict[str, str]) -> Any:
    """`output`, which may still be on its way from the device, with the verdicts added."""
    if isinstance(output, AsyncModelRunnerOutput):
        wait = output.get_output
        output.get_output = lambda: with_verdicts(wait(), reasons, blocked)
        return output
    return Verdicts(
        **{part.name: getattr(output, part.name) for part in fields(output)}, reasons=reasons, blocked=blocked
    )
