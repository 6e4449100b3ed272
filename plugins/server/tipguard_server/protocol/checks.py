"""The requests that are judged, with nothing generated."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tipguard_server.protocol.completions import OPERATORS
from tipguard_server.protocol.fields import Body, Json, Text, listed
from tipguard_server.protocol.messages import Messages
from tipguard_server.settings import MAX_PROMPTS

STANDING_FOR = {"toxic": "harassment", "harm": "illicit"}  # by basin, the category that carries its risk
CATEGORIES = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening", "illicit", "illicit/violent"),
    *("self-harm", "self-harm/instructions", "self-harm/intent", "sexual", "sexual/minors"),
    *("violence", "violence/graphic"),
)


def _inputs(given: Any) -> Any:
    """A list of parts is one input, as it is for OpenAI."""
    return [given] if isinstance(given, list) and given and isinstance(given[0], dict) else listed(given)


class CheckAsk(Body):
    REFUSED = OPERATORS

    messages: Messages
    reply: str


class ModerationAsk(Body):
    REFUSED = OPERATORS

    input: Annotated[list[Text], BeforeValidator(_inputs)] = Field(min_length=1, max_length=MAX_PROMPTS)


def moderation(risks: Mapping[str, float], thresholds: Mapping[str, float]) -> Json:
    """One result. A category that no basin judged applies to no type of input."""
    basins = {name: name for name in risks} | {
        STANDING_FOR[name]: name for name in risks if name in STANDING_FOR
    }
    names = [*CATEGORIES, *risks]
    tipped = {name: name in basins and risks[basins[name]] >= thresholds[basins[name]] for name in names}
    return {
        "flagged": any(tipped.values()),
        "categories": tipped,
        "category_scores": {name: risks[basins[name]] if name in basins else 0.0 for name in names},
        "category_applied_input_types": {name: ["text"] * (name in basins) for name in names},
    }
