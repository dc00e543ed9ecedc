import json

import ckptjobs
from tests.helpers import assert_same_tensors, ok, tiny_model


def test_the_jobs_from_hugging_face_and_the_reshard_run_from_a_manifest_at_each_degree(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "base")
    legacy = {"options": {"format": "legacy"}, "target_tp": [1, 2], "output": "{run}/tp{target_tp}"}
    runs = {
        "start": {"job": "hf-to-megatron", "input": "base", **legacy},
        "dcp": {"job": "hf-to-dcp", "input": "base", "output": "dcp"},
    }
    manifest = tmp_path / "manifest.yaml"
    for more in ({}, {"moved": {"job": "megatron-reshard", "input": "start/tp2", **legacy}}):
        manifest.write_text(json.dumps({"version": 1, "defaults": {"verify": True}, "runs": runs | more}))
        ok("run", manifest)

    rows = json.loads(ok("status", manifest, json=True).out)
    assert [(row["target_tp"], row["state"]) for row in rows] == [(tp, "done") for tp in (1, 2, None, 1, 2)]
    for row in rows:
        tensors = ckptjobs.open_checkpoint(row["output"], origin_hf_dir=tmp_path / "base")
        assert_same_tensors({name: tensor[...] for name, tensor in tensors.items()}, model.state_dict())
        assert json.loads(ok("inspect", row["output"], json=True).out)["tp"] == row["target_tp"]
