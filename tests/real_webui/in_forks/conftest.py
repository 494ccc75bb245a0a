"""One server for each fork, which has converted every checkpoint. ../forks.py finds the forks."""

import pytest

from ..forks import HOSTS, Fork, is_installed, make_fork_models, set_up_fork_data
from ..make_upscalers import make_upscalers

PROFILE = {
    "batch": "1-4",
    "width": "64-256",
    "height": "64-256",
    "prefer": "128x64",
    "tokens": "75-150",
}


@pytest.fixture(scope="session", params=HOSTS)
def host(request):
    if not is_installed(host := request.param):
        pytest.skip(f"needs an installed {host}: set SD_{host.upper()}_DIR")
    return host


@pytest.fixture(scope="session")
def new_data(tmp_path_factory):
    """Makes data folders that have the same models, and each an empty store."""
    maker, folder = next(filter(is_installed, HOSTS)), tmp_path_factory.mktemp("models")
    models = make_fork_models(maker, folder, "sd1", "other", "inpaint", "xl")

    def make(name, background=False):
        data = tmp_path_factory.mktemp(name)
        for file in models.glob("*/*.safetensors"):
            (link := data / "models" / file.relative_to(models)).parent.mkdir(
                parents=True, exist_ok=True
            )
            link.symlink_to(file)
        make_upscalers(data)
        return set_up_fork_data(data, "sd1", background)

    return make


@pytest.fixture(scope="session")
def server(host, new_data):
    with Fork(host, new_data(host)) as server:
        server.conversion = server.convert(checkpoints="all", **PROFILE)
        server.import_memory_manager()
        yield server


@pytest.fixture
def fork(server):
    """Has "sd1" selected. A test fails if a script raised, which the host only prints."""
    server.select("sd1")
    start = len(server.log.read_text())
    with server.restoring_settings():
        yield server
    log = server.log.read_text()[start:]
    assert "Traceback" not in log, log
