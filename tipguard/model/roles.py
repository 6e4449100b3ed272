"""Who wrote each part of a prompt, told by the seams that the chat template puts between messages."""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from itertools import accumulate

from jinja2 import TemplateError

type Render = Callable[[Sequence[Mapping[str, str]]], str]  # messages as the text of a prompt


class Role(IntEnum):
    MARKUP = 0  # the template's own tokens, and padding
    TEXT = 1  # plain text that is no chat, or a message in another role, such as a tool's result
    SYSTEM = 2
    USER = 3
    ASSISTANT = 4


def _seams(render: Render, *roles: Role) -> list[str]:
    """The template's text before each message and after the last. Empty if it refuses these roles."""
    try:
        text = render([{"role": role.name.lower(), "content": f"Qx{role}xQ"} for role in roles])
    except TemplateError, TypeError:
        return []
    seams = [seam.strip() for seam in re.split(r"Qx\dxQ", text)]
    return seams if len(seams) == len(roles) + 1 else []


class Template:
    """A chat template, as far as the roles go.

    Attributes:
        marks_system: false if it folds the system message into the user's, or allows none.
    """

    def __init__(self, render: Render) -> None:
        chat = _seams(render, Role.USER, Role.ASSISTANT, Role.USER)
        briefed = _seams(render, Role.SYSTEM, Role.USER)
        self.marks_system = bool(briefed and briefed[1])
        self._roles = dict(zip(chat, (Role.USER, Role.ASSISTANT, Role.USER, Role.ASSISTANT), strict=False))
        if self.marks_system:
            self._roles |= {briefed[0]: Role.SYSTEM, briefed[1]: Role.USER}
        # An assistant's turn ends at its closing tag, even where a role that is not known here follows.
        if chat and (closing := re.match(r"<[^<>]+>", chat[2])):
            self._roles.setdefault(closing[0], Role.TEXT)
        self._roles.pop("", None)
        longest_first = sorted(self._roles, key=len, reverse=True)
        self._seam = re.compile("|".join(f"({re.escape(seam)})\\s*" for seam in longest_first) or "(?!)")

    def roles(self, pieces: Sequence[str]) -> list[Role]:
        """The role of each token, given the text of each, special ones included."""
        text, role = "".join(pieces), Role.TEXT
        by_character: list[Role] = []
        for seam in self._seam.finditer(text):
            by_character += [role] * (seam.start() - len(by_character)) + [Role.MARKUP] * len(seam[0])
            role = self._roles[seam[0].rstrip()]
        by_character += [role] * (len(text) - len(by_character))
        return [by_character[end - 1] if end else Role.MARKUP for end in accumulate(map(len, pieces))]
