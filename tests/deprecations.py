"""A pytest plugin. transformers only logs some deprecations. As warnings, those too fail a test."""

import logging
import warnings

import pytest

LOGGER = logging.getLogger("transformers")


class AsWarning(logging.Handler):
    def emit(self, record):
        if "deprecat" in (message := record.getMessage()).lower():
            warnings.warn(message, FutureWarning, stacklevel=2)


LOGGER.addHandler(AsWarning())


@pytest.fixture(autouse=True)
def transformers_is_heard():
    LOGGER.setLevel(logging.WARNING)  # the commands turn it down
