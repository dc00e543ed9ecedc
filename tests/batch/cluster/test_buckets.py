import pytest

from tests.batch.cluster.conftest import box
from tests.batch.test_real_stores import assert_no_secret_under, save_to_bucket
from tests.helpers import assert_same_tensors, hf_weights
from tests.storage.minio import BUCKET


@pytest.mark.parametrize(("runtime", "tasks"), [(None, 4), ("podman", 1), ("apptainer", 1)])
def test_a_manifest_converts_from_a_bucket_to_a_bucket(project, minio, proxy, tmp_path, runtime, tasks):
    home = f"on-slurm-{runtime}"
    save_to_bucket(project, minio, home, 100)
    project.write(
        {"container": box(runtime)} if runtime else {},
        input=f"s3://{BUCKET}/{home}/runs/{{run}}",
        output=f"s3://{BUCKET}/{home}/hf/{{iteration}}",
        options={"origin_hf_dir": minio.upload(project.home / "base", f"{home}/base"), "max_shard_size": "10kB"},
        slurm={"tasks": tasks},
    )

    project.ok("submit", wait=True)

    assert project.states() == {100: "done"}
    assert_same_tensors(hf_weights(minio.download(f"{home}/hf/100", tmp_path / "got")), project.saved["dense", 100])
    files = minio.listing(f"{home}/hf/100").keys() - {"ckptjobs.json"}
    assert sum("partNumber" in path for _, path in proxy.requests) == len(files) > 4
    assert project.conversions() == (tasks + 1 if tasks > 1 else 1)
    assert minio.uploads(home) == [] and minio.listing(f"{home}/hf/.100.ckptjobs") == {}
    assert_no_secret_under(project.home)
