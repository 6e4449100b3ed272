import json

import pytest
from typer.testing import CliRunner

from tipguard.cli import app


@pytest.fixture
def command():
    """Runs `tipguard` and returns its standard output, parsed strictly if --json was given."""

    def run(*arguments):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return (
            json.loads(result.stdout, parse_constant=pytest.fail) if "--json" in arguments else result.stdout
        )

    return run
