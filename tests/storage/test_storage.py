"""What a shared file system does to claims and to sources. tests/engine/faults fails every call of whole commands."""

import ast
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from ckptjobs import storage
from ckptjobs.core.errors import Busy, Refusal
from ckptjobs.storage import claim, sources


@contextmanager
def beating(path, skew):
    """A live claim of a host whose clock is `skew` seconds ahead."""
    stop = threading.Event()

    def beat():
        while not stop.wait(0.02):
            os.utime(path, (time.time() + skew,) * 2)

    path.touch()
    os.utime(path, (time.time() + skew,) * 2)
    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("skew", [-86_400, 0, 86_400])
def test_a_claim_from_another_host_holds_while_it_is_touched_whatever_its_clock(tmp_path, monkeypatch, skew):
    theirs = tmp_path / "sole+elsewhere+1+1+0"
    with beating(theirs, skew):
        assert claim.live_roles(tmp_path) == {"sole"}
        with pytest.raises(Busy), claim.Claim(tmp_path, tmp_path):
            pass

    monkeypatch.setattr(claim, "EXPIRY", 0.1)
    with claim.Claim(tmp_path, tmp_path):
        assert not theirs.exists()


def test_a_source_is_asked_about_by_opening_it_since_stat_may_be_cached(tmp_path, monkeypatch):
    (path := tmp_path / "shard").write_text("one save")
    file, cached = sources.SourceFile(path), path.stat()
    path.write_text("another save")
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="changed"):
        patch.setattr(os, "stat", lambda *args, **flags: cached)
        sources.require_unchanged([file])


@pytest.mark.parametrize("name", ["a/b", "link/new/..", "link/../new/deep", "dangling", "dangling/below", "a/file/x"])
def test_a_real_path_is_the_one_that_pathlib_gives(tmp_path, name):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/file").touch()
    (tmp_path / "link").symlink_to("a/b")
    (tmp_path / "dangling").symlink_to("link/later")
    assert storage.real(tmp_path / name) == (tmp_path / name).resolve()


SWALLOWING = {"exists", "lexists", "is_dir", "isdir", "is_file", "isfile", "is_symlink", "islink"}
SWALLOWING |= {"glob", "iglob", "rglob", "walk", "resolve", "realpath"}


def calls_that_swallow_errors(source):
    """Such as `path.exists()`, `os.walk` or `filter(Path.is_dir, ...)`, but not `storage.exists`."""
    nodes = list(ast.walk(ast.parse(source)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    found = []
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr in SWALLOWING:
            owner = ast.unparse(node.value)
            if owner in ("Path", "os.path") or (node in called and owner not in ("storage", "ast")):
                found.append(ast.unparse(node))
    return found


def test_only_the_storage_module_asks_whether_a_path_is_there():
    package = Path(storage.__file__).parents[1]
    texts = {str(path.relative_to(package)): path.read_text() for path in package.rglob("*.py")}
    found = {name: calls_that_swallow_errors(source) for name, source in texts.items()}
    assert found.pop("storage/local.py")
    assert {name: calls for name, calls in found.items() if calls} == {}


OPENING = {"open", "os.open", "os.stat", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.pread", "os.preadv"}
PATH_METHODS = {"iterdir", "read_text", "write_text", "write_bytes", "unlink", "mkdir", "rmdir", "lstat"}
MAY_OPEN = ("storage/", "engine/output_files.py", "engine/staging.py", "batch/")  # batch keeps its state in files
TEMPORARY_FILES = ("cli.py", "hf/local_files.py", "hf/modeling/architecture.py")


def test_only_stores_and_publishers_open_files():
    """mypy holds the rest: a `Location` may be a `Url`, which no function of the standard library takes."""
    package, found = Path(storage.__file__).parents[1], []
    for path in package.rglob("*.py"):
        if not str(path.relative_to(package)).startswith(MAY_OPEN + TEMPORARY_FILES):
            calls = [node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
            opening = [
                call for call in calls if ast.unparse(call) in OPENING or getattr(call, "attr", 0) in PATH_METHODS
            ]
            found += [f"{path}:{call.lineno}" for call in opening]
    assert found == []
