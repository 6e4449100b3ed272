"""How any request is read. A hint is let pass, and what would change the reply is honoured or refused."""

import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tipguard_server.errors import ApiError
from tipguard_server.settings import MAX_LABEL_LENGTH

type Json = dict[str, Any]
type Label = Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]
type Refused = dict[str, tuple[Any, ...]]  # by name, the values that ask for nothing and so are let pass

TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def refusal(name: str, advice: str = "Leave it out.") -> ApiError:
    return ApiError(400, "unsupported_parameter", f"This server cannot honour `{name}`. {advice}", name)


def _joined(content: Any) -> Any:
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return content
    if any(part.get("type") not in TEXT_PARTS for part in content):
        message = 'This server reads text alone. Send only content parts of type "text".'
        raise ApiError(400, "unsupported_value", message, "messages")
    texts = [part.get("text", part.get("refusal")) for part in content]
    return "\n".join(texts) if all(isinstance(text, str) for text in texts) else content


def listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


type Text = Annotated[str, BeforeValidator(_joined)]  # a string, or a list of parts


class Fields(BaseModel):
    """Ignores unknown fields, but for those in `REFUSED`. Null is unset."""

    model_config = ConfigDict(extra="ignore", strict=True, allow_inf_nan=False, frozen=True)
    REFUSED: ClassVar[Refused] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, neutral in cls.REFUSED.items():
            value = given.get(name)
            if name in given and not any(
                value == one and (value is False) == (one is False) for one in neutral
            ):
                other = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                raise refusal(name, f"Leave it out{other}.")
        return given


class Body(Fields):
    model: Label | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as failure:
            error = failure.errors(include_input=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
        param = param.removeprefix(".")[:MAX_LABEL_LENGTH]
        if not param:
            raise ApiError(400, "invalid_json", f"The body must be one JSON object. {error['msg']}.")
        code = "missing_required_parameter" if error["type"] == "missing" else "invalid_value"
        raise ApiError(400, code, f"Invalid `{param}`: {error['msg']}.", param)
