import pytest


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
