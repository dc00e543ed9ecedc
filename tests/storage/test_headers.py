"""`verify` asks the safetensors library too."""

import numpy as np
from safetensors.numpy import save

from ckptjobs.engine import receipt
from tests.helpers import cli


def test_a_file_with_the_right_checksum_that_safetensors_cannot_open_is_a_fault(tmp_path):
    for data, status in [(whole := save({"a": np.arange(6)}), 0), (whole + b"\0", 1)]:
        (path := tmp_path / "model.safetensors").write_bytes(data)
        files = {path.name: receipt.file_entry(path, len(data), receipt.file_checksum(path))}
        receipt.Receipt("convert", {}, receipt.Source("in", None, ""), files).write(tmp_path)
        result = cli("verify", tmp_path)
        assert result.status == status
    assert "safetensors cannot open model.safetensors" in str(result)
