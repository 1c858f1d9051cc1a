import pytest

from server.harness import Server, why_not_installed


@pytest.fixture(scope="module")
def start_server(tmp_path_factory):
    """Starts a server on an empty repository. It runs until the file's last test."""
    if reason := why_not_installed():
        pytest.skip(reason)
    started = []

    def start(*flags, **options):
        folder = tmp_path_factory.mktemp("server")
        started.append(Server(folder / "models", folder / "log", *flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()
