import pytest

from tests.batch.inline import Nightly
from tests.batch.project import FAULTS, Gate, Project


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "a team's project")
    yield project
    print(project.logs())  # pytest shows this if the test failed


@pytest.fixture
def nightly(tmp_path, monkeypatch):
    return Nightly(tmp_path / "a team's project", monkeypatch)


@pytest.fixture
def gate(tmp_path, monkeypatch):
    gate = Gate(tmp_path / "gate")
    monkeypatch.setenv("PYTHONPATH", FAULTS)
    monkeypatch.setenv("GATE", str(gate.folder))
    yield gate
    gate.open()


@pytest.fixture
def fill_disk(tmp_path, monkeypatch):
    """`fill_disk(n)` makes the next n workers meet a full disk."""
    counter = tmp_path / "disk-full"
    monkeypatch.setenv("PYTHONPATH", FAULTS)
    monkeypatch.setenv("DISK_FULL", str(counter))
    return lambda times: counter.write_text(str(times))
