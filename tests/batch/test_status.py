"""With no key set, `status` exits 0 only if all is well; and a manifest means the save that `convert` means."""

import json
import os
import shutil

import pytest
import torch

from ckptjobs.batch import manifest
from ckptjobs.batch.ledger import history
from ckptjobs.batch.status.item_status import brief
from tests.batch.inline import DAY, HOUR
from tests.batch.project import RECORD_ALERT
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, snapshot, tiny_model
from tests.trainers.deepspeed.many_ranks import save_stage_3
from tests.trainers.saves import save_as_lightning, save_as_trainer, save_model, weights


def test_a_save_that_sits_for_two_days_fails_status_even_if_it_is_touched(nightly):
    nightly.write(on_failure=RECORD_ALERT)
    nightly.save(100)
    nightly.wait(47 * HOUR)
    assert nightly.is_well()
    nightly.wait(2 * HOUR)
    nightly.touch(nightly.source(100))
    assert not nightly.is_well() and "pending for 2d" in nightly.item(100)["reason"]
    nightly.write(max_age="1w", on_failure=RECORD_ALERT)
    assert nightly.is_well()
    nightly.write(on_failure=RECORD_ALERT)
    nightly.ok("run")
    nightly.wait(30 * DAY)
    assert nightly.is_well() and not nightly.alerts()


@pytest.mark.parametrize("keys", [{"iterations": "latest"}, {"keep": {"last": 1}}], ids=["latest", "keep"])
def test_a_stopped_cron_shows_though_each_day_brings_a_fresh_save_and_deletes_the_last(nightly, keys):
    nightly.write(**keys)
    nightly.save(0)
    nightly.ok("run")
    well = []
    for day in range(1, 5):
        nightly.wait(DAY)
        nightly.save(day)
        shutil.rmtree(nightly.source(day - 1))
        well.append(nightly.is_well())
    assert well == [True, True, False, False]
    nightly.ok("run")
    assert nightly.is_well()


@pytest.mark.parametrize("keys", [{}, {"iterations": "latest"}, {"iterations": "latest", "output": "serve"}])
@pytest.mark.parametrize("delete", [shutil.rmtree, lambda save: [path.unlink() for path in save.iterdir()]])
def test_a_wanted_save_that_status_has_seen_is_missed_when_it_goes(nightly, keys, delete):
    nightly.write(**keys)
    nightly.save(100, tracker=False)
    nightly.ok("run")
    nightly.save(200, tracker=False)
    assert nightly.is_well()
    delete(nightly.source(200))
    nightly.ok("run")
    assert (nightly.states()[200], nightly.is_well()) == ("missed", False)
    nightly.ok("skip", "dense", 200)
    assert nightly.is_well()


def test_an_output_is_not_done_when_its_save_was_written_again_and_then_deleted(nightly):
    nightly.write()
    nightly.save(100, 200)
    nightly.ok("run")
    nightly.save(200)
    assert nightly.states()[200] == "stale"
    shutil.rmtree(nightly.source(200))
    for _ in range(2):
        assert (nightly.states()[200], nightly.is_well()) == ("missed", False)
        nightly.ok("run")


def test_skipping_a_lost_save_does_not_hide_the_loss_of_the_next_one_with_its_number(nightly):
    nightly.write()
    for _ in range(2):
        nightly.wait(3600)
        nightly.save(100, 200)
        nightly.states()
        shutil.rmtree(nightly.source(100))
        assert (nightly.states()[100], nightly.is_well()) == ("missed", False)
        nightly.ok("skip", "dense", 100)
        assert nightly.is_well()


def test_an_output_of_a_save_that_was_replaced_takes_no_place_in_keep(nightly):
    nightly.write(iterations="latest", keep={"last": 2})
    for iteration in (100, 200):
        nightly.save(iteration)
        nightly.ok("run")
    nightly.wait(3600)
    nightly.save(200, 300)
    nightly.states()
    shutil.rmtree(nightly.source(200))
    nightly.ok("run")
    nightly.assert_converted(100, 300)


def test_a_save_that_was_cut_short_fails_status_once_nothing_writes_to_it(nightly):
    nightly.write()
    nightly.save(100, 200, tracker=False)
    (nightly.source(100) / ".metadata").unlink()
    nightly.touch(nightly.source(100))
    nightly.ok("run")
    assert nightly.is_well()
    nightly.wait(2 * HOUR)
    assert not nightly.is_well() and "cut short" in nightly.item(100)["reason"]
    nightly.save(100, tracker=False)
    nightly.ok("run")
    assert nightly.is_well()


def test_a_long_reason_keeps_its_beginning_and_its_end(nightly):
    nightly.save(100)
    nightly.write(after=["./" + "x" * 200 + "/y" * 900])
    nightly("run")
    reason = nightly.item(100)["reason"]
    assert len(reason) <= 600 and reason == brief(reason)
    assert reason.startswith("the output is published") and reason.endswith("No such file or directory")


def test_a_save_that_gains_a_file_is_converted_again_and_one_that_loses_its_optimizer_is_not(nightly):
    save = nightly.home / "runs/dense/checkpoint-5"
    tiny_model(seed=5).save_pretrained(save)
    nightly.write(job="convert", options={"origin_hf_dir": None})
    nightly.ok("run")
    (save / "chat_template.jinja").write_text("{{ messages }}")
    torch.save({}, save / "optimizer.pt")
    assert (nightly.states(), nightly.is_well()) == ({5: "stale"}, False)
    nightly.ok("run")
    assert (nightly.output(5) / "chat_template.jinja").read_text() == "{{ messages }}"
    (save / "optimizer.pt").unlink()
    (save / "scores.json").write_text("{}")
    assert nightly.states() == {5: "done"}


def test_a_deepspeed_save_under_any_name_is_stale_when_it_is_written_again_or_gains_optimizer_files(nightly):
    save = nightly.home / "runs/dense/epoch_1"
    nightly.write(job="convert", input="runs/dense/epoch_{iteration}", options={"dtype": "bfloat16"})
    for seed in (1, 2):
        shutil.rmtree(save, ignore_errors=True)
        save_stage_3(weights(seed), save, ranks=2)
        shutil.copy(nightly.home / "base/config.json", save)
        nightly.ok("run")
        assert_same_tensors(hf_weights(nightly.output(1)), weights(seed))
    (save / "global_step1/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt").touch()
    assert "optim_states.pt" in nightly.item(1)["reason"] and not nightly.is_well()


def test_a_manifest_refuses_the_runs_that_convert_refuses(nightly):
    folder = nightly.home / "runs"
    save_as_lightning(folder / "twins/step=5.ckpt", 5)
    save_as_lightning(folder / "twins/step=5-EMA.ckpt", 5, seed=6)
    save_as_trainer(folder / "top", 10)
    save_model(folder / "top", seed=5, step=5)
    save_as_lightning(folder / "last/step=5.ckpt", 5)
    os.truncate(save_as_lightning(folder / "last/last.ckpt", 10), 3000)
    nightly.touch(folder)
    nightly.wait(DAY)
    nightly.write(job="convert", iterations="latest", runs=["twins", "top", "last"])

    assert_refused(nightly("run"), "step=5-EMA.ckpt", "at its top", "last.ckpt")
    assert not (nightly.home / "hf/twins").exists() and not (nightly.home / "hf/top").exists()


def test_best_and_final_follow_the_trainer_and_keep_holds_both(nightly):
    run = nightly.home / "runs/dense"
    nightly.write(job="CONVERT", iterations=["Best", "FINAL"], keep={"last": 1})
    for step, best, outputs in [(5, None, []), (10, 5, [5]), (15, 10, [10])]:
        save_as_trainer(run, step, of=17, best=best)
        nightly.ok("run")
        assert nightly.outputs() == outputs
    save_model(run, seed=17)
    nightly.ok("run", dry_run=True)
    nightly.ok("run")
    assert (nightly.outputs(), nightly.is_well()) == ([10, 17], True)
    for step in (10, 17):
        assert_same_tensors(hf_weights(nightly.output(step)), weights(step))


def test_a_dry_run_of_run_writes_nothing_and_fails_as_the_job_would(nightly):
    nightly.save(100)
    nightly.write(iterations="ALL")
    before = snapshot(nightly.home)
    said = nightly.ok("run", dry_run=True).out
    assert "dense 100" in said and "#SBATCH" not in said and snapshot(nightly.home) == before
    nightly.write(options={"origin_hf_dir": "./nowhere"})
    assert_refused(nightly("run", dry_run=True), "nowhere")


def test_no_folder_name_starts_a_line_of_the_batch_script(nightly, tmp_path):
    nightly.save(100)
    nightly.write(top={"state_dir": str(tmp_path / "state")})
    home = nightly.home.rename(tmp_path / "evals\ntouch oops #")
    script = ok("submit", home / "nightly.yaml", dry_run=True).out.partition("#!")[2]
    assert "#SBATCH --chdir" in script and "oops" not in script
    (home / "nightly.yaml").write_text((home / "nightly.yaml").read_text().replace(str(tmp_path / "state"), "state"))
    assert_refused(cli("submit", home / "nightly.yaml", dry_run=True), "state_dir")


def test_an_origin_with_a_revision_is_a_hub_id(nightly):
    nightly.write(options={"origin_hf_dir": "Qwen/Qwen3-8B@refs/pr/3"})
    (variant,) = manifest.load(nightly.manifest).runs["dense"].variants
    assert variant.uses_hub and not variant.folders


def test_init_before_the_first_save_writes_a_manifest_that_converts_it(nightly):
    (nightly.home / "runs/dense/wandb").mkdir(parents=True)
    ok("init", nightly.home / "runs/dense", nightly.manifest, origin_hf_dir=nightly.home / "base")
    assert nightly.is_well()
    nightly.save(100)
    nightly.ok("run")
    nightly.assert_converted(100)


@pytest.mark.parametrize("adapter", ["default", "sft"])
def test_init_on_a_lora_run_writes_a_manifest_that_merges(nightly, adapter):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(nightly.home / "base")
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False), adapter)
    model.save_pretrained(nightly.home / "runs/dense/checkpoint-2")
    (nightly.home / "runs/dense/checkpoint-2/trainer_state.json").write_text(json.dumps({"global_step": 2}))
    ok("init", nightly.home / "runs/dense", nightly.manifest)
    nightly.ok("run")
    torch.testing.assert_close(hf_weights(nightly.output(2)), dict(model.merge_and_unload().state_dict()))


def test_logs_reads_the_history_only_as_far_back_as_it_must(nightly, monkeypatch):
    nightly.write(keep={"last": 1})
    for iteration in (100, 200, 300):
        nightly.save(iteration)
        nightly.ok("run")
        nightly.wait(62 * DAY)
    shutil.rmtree(nightly.source(200))
    nightly.ok("run")
    read, whole = [], history._bytes
    monkeypatch.setattr(history, "_bytes", lambda path: read.append(path) or whole(path))

    assert "dense 300" in nightly.ok("logs", "dense").out and not read
    assert "dense 200" in nightly.ok("logs", "dense", 200).out
    assert read and min(nightly.home.glob("state/*/history/*.jsonl")) not in read


def test_of_two_runs_that_overlap_the_second_leaves_later_iterations_to_the_first(project):
    project.save(100, 200)
    second = project.line("run")
    project.write(
        after=["sh", "-c", 'if [ "$0" = 100 ]; then "$@"; fi; echo "$0" >> after.log', "{iteration}", *second]
    )
    project.ok("run")
    assert project.after_calls() == ["100", "200"]
