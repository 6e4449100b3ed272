"""A pytest plugin. transformers only logs some deprecations. As warnings, those too fail a test."""

import logging
import warnings
from traceback import walk_stack

import pytest

LOGGER = logging.getLogger("transformers")


class AsWarning(logging.Handler):
    def emit(self, record):
        drafting = any(frame.f_code.co_name == "_generate_candidates" for frame, _ in walk_stack(None))
        # To draft with an assistant, transformers calls itself in a way that it has deprecated.
        if "deprecat" in (message := record.getMessage()).lower() and not drafting:
            warnings.warn(message, FutureWarning, stacklevel=2)


LOGGER.addHandler(AsWarning())


@pytest.fixture(autouse=True)
def transformers_is_heard():
    LOGGER.setLevel(logging.WARNING)  # the commands turn it down
