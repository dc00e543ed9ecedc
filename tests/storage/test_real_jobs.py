"""Every job, from a bucket to a bucket, judged as its output in a folder is."""

import pytest

from tests.engine.faults.scenes import JOBS, _hf
from tests.helpers import ok


@pytest.mark.parametrize("job", JOBS)
def test_a_job_reads_and_writes_a_bucket(minio, tmp_path, job):
    make, input_flag, flags, judge = JOBS[job]
    make(tmp_path / "in", 1)
    _hf(tmp_path / "origin", 0)
    source, origin = (minio.upload(tmp_path / name, f"{job}/{name}") for name in ("in", "origin"))
    flags = {name: origin if value == "origin" else value for name, value in flags.items()}
    output = source.replace("/in", "/out")

    ok(job, **{input_flag: source, "output_dir": output}, **flags)

    judge(minio.download(f"{job}/out", tmp_path / "got/out"), 1)
    ok("verify", output)
    ok("inspect", output)
