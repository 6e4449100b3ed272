import pytest

from served import Served


@pytest.fixture(scope="session")
def served():
    server = Served(max_body_bytes=20_000, max_prompt_tokens=100, max_new_tokens=120)
    yield server.start().ready()
    server.stop()


@pytest.fixture
def serve():
    """Makes servers that have not been started, and stops them after the test."""
    made = []

    def make(**settings):
        made.append(Served(**settings))
        return made[-1]

    yield make
    for server in made:
        server.stop()
