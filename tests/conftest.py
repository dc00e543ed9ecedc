import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # trainers and broadcast-load would want a GPU for each rank
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SLOW = (
    *("engine/faults/", "engine/test_memory", "fuzz/", "pinned/", "live/test_broadcast", "jobs/test_pairs"),
    *("batch/test_nights", "batch/test_silence", "batch/test_operator", "batch/test_run", "batch/test_keep"),
    *("batch/cluster/", "live/test_gpu"),
)
"""A plain `pytest` leaves these out, with the tests that are marked `slow` or `large`."""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also the slow tests, and those that need a trainer or the Hub")
    parser.addoption("--rest", action="store_true", help="with --all: only what a plain `pytest` leaves out")


def pytest_ignore_collect(collection_path, config):
    """These modules import what only `make test-all` installs. A file that is named on the command line still runs."""
    return (collection_path.name.startswith("test_real_") and not config.getoption("all")) or None


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        name = item.path.relative_to(config.rootpath / "tests").as_posix()
        is_marked = item.get_closest_marker("slow") or item.get_closest_marker("large")
        return bool(is_marked or name.startswith(SLOW) or item.path.name.startswith("test_real_"))

    wants_slow = config.getoption("rest")
    if wants_slow or (not config.getoption("all") and config.args_source is not pytest.Config.ArgsSource.ARGS):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item) != wants_slow])
        items[:] = [item for item in items if is_slow(item) == wants_slow]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.environ["CUDA_VISIBLE_DEVICES"]:
        pytest.skip("on a machine with a GPU, run CUDA_VISIBLE_DEVICES=0 pytest -m gpu")


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    from tests.storage.minio import running

    with running(tmp_path_factory.mktemp("minio")) as minio:
        yield minio


@pytest.fixture
def proxy(minio_server, monkeypatch):
    """The product reaches MinIO through this, and boto3 tries each request once."""
    from tests.storage.minio import Proxy, use

    with Proxy(minio_server) as proxy:
        use(monkeypatch, proxy.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        yield proxy


@pytest.fixture
def minio(minio_server, proxy):
    return minio_server


@pytest.fixture
def hub(monkeypatch):
    from tests.storage.hub_server import Hub

    with Hub() as hub:
        hub.use(monkeypatch)
        monkeypatch.setattr("ckptjobs.storage.hub.PAUSES", (0, 0))
        yield hub
