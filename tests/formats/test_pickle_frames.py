import pickle

import pytest

from ckptjobs.formats import pickles
from ckptjobs.storage.sources import SourceFile


@pytest.mark.parametrize("length", range(18))
def test_a_frame_that_ends_inside_an_opcode_changes_nothing(tmp_path, length):
    """Or the unpickler would take arguments for opcodes, which nothing has checked."""
    body = pickle.dumps((70000, "some text"), 2)[2:]
    data = b"\x80\x04" + pickle.FRAME + length.to_bytes(8, "little") + body
    (path := tmp_path / "framed").write_bytes(data)
    assert pickles.loads(data, SourceFile(path)) == (70000, "some text")
