"""A manifest over runs that DeepSpeed is writing, by itself and under transformers' Trainer."""

import json
from concurrent.futures import ThreadPoolExecutor

import yaml

from tests.batch.project import until
from tests.helpers import assert_same_tensors, hf_weights, ok, on_ranks
from tests.trainers.deepspeed.training import build, train_slowly

RUNS = ("stage2", "stage3", "trainer")


def test_each_save_is_converted_once_it_is_finished_and_no_sooner(tmp_path):
    build().save_pretrained(tmp_path / "base")
    for run in RUNS:
        (tmp_path / "runs" / run).mkdir(parents=True)
    manifest, gate = tmp_path / "nightly.yaml", tmp_path / "paused"
    defaults = {"job": "convert", "input": "runs/{run}", "output": "hf/{run}/{iteration}", "iterations": "all"}
    defaults["options"] = {"origin_hf_dir": "base"}
    manifest.write_text(yaml.safe_dump({"version": 1, "defaults": defaults, "runs": {run: {} for run in RUNS}}))

    def converted():
        ok("run", manifest)
        items = json.loads(ok("status", manifest, json=True).out)
        return sorted((item["run"], item["iteration"]) for item in items if item["state"] == "done")

    seen = []
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(on_ranks, 2, train_slowly, tmp_path / "runs", gate, seconds=300)
        while until(lambda: gate.exists() or training.done()) and not training.done():
            try:
                seen.append(converted())
            finally:
                gate.unlink()
        masters = training.result()[0]

    saves = [(run, step) for run in RUNS for step in (1, 2)]
    # Rank 0 pauses twice in a save: before its model file, and before its optimizer file.
    assert seen == [saves[:count] for count in range(len(saves)) for _ in range(2)]
    assert converted() == saves
    for run, step in saves:
        assert_same_tensors(hf_weights(tmp_path / "hf" / run / str(step)), masters[run][step])
