"""Writes the pinned files of a release, with that release's own code. They are never to be written again.

mkdir /tmp/first && git archive fd829e8 | tar -x -C /tmp/first
PYTHONPATH=/tmp/first python -P tests/pinned/make.py first

The second release is 2c2223c.
"""

import inspect
import json
import os
import pickle
import shutil
import sys
import tarfile
from importlib import import_module
from pathlib import Path

import ckptjobs
from ckptjobs.batch import manifest
from ckptjobs.batch.ledger import Ledger
from ckptjobs.batch.scheduling import attempts
from ckptjobs.batch.status import survey
from ckptjobs.batch.task import Task
from ckptjobs.cli import COMMANDS
from ckptjobs.jobs import JOBS
from tests.helpers import cli, ok, save_dcp, tiny_model
from tests.trainers.megatron_llm import saving as megatron_llm
from tests.trainers.sat import saving as sat

RELEASE = sys.argv[1]
PINNED = Path(__file__).resolve().parent / ("" if RELEASE == "first" else RELEASE)
HOME = Path(f"/tmp/ckptjobs-{RELEASE}-release")
MANIFEST = HOME / "nightly.yaml"
FILE_TIME = 1_700_000_000


def llama(seed):
    return tiny_model(seed=seed, hidden_size=8, intermediate_size=12, head_dim=2, num_hidden_layers=2, vocab_size=20)


def set_modes_and_times():
    for path in filter(Path.is_file, HOME.rglob("*")):
        path.chmod(0o644)
        os.utime(path, (FILE_TIME, FILE_TIME))


def save_inputs():
    llama(0).save_pretrained(HOME / "base")
    for step in (100, 200, 300):
        save_dcp({"model": llama(step).state_dict()}, HOME / f"runs/fsdp/step_{step}")
    for run in ("cut-short", "cut-short-megatron"):
        save_dcp(llama(1).state_dict(), HOME / f"runs/{run}/step_5")
        (HOME / f"runs/{run}/step_5/__0_0.distcp").write_bytes(b"")
    ok("hf-to-megatron", input_dir="base", output_dir="runs/megatron", format="legacy", target_tp=2)
    (HOME / "runs/megatron/ckptjobs.json").unlink()
    sat.save_sat(HOME / "runs/sat", tp=2, model=sat.Model(heads=4, head=2, inner=16, vocabulary=12, layers=1))
    megatron_llm.save_megatron_llm(HOME / "runs/falcon", model=megatron_llm.Model(hidden=4, head=2, layers=1))
    if RELEASE != "first":
        save_inputs_of_later_jobs()
    set_modes_and_times()


def save_inputs_of_later_jobs():
    from tests.targets.migrate.saving import save_legacy_run, trained
    from tests.trainers.deepspeed.many_ranks import save_stage_3

    llama(2).save_pretrained(HOME / "runs/trainer/checkpoint-2")
    (HOME / "runs/trainer/checkpoint-2/trainer_state.json").write_text('{"global_step": 2}')
    save_stage_3(llama(3).state_dict(), HOME / "runs/deepspeed", ranks=2)
    save_legacy_run(*trained(llama(4)), HOME / "runs/adam")
    save_dcp(llama(5).state_dict(), HOME / "teams/found-a/step_7")


def convert_prune_and_skip():
    text = (PINNED / "project/nightly.yaml").read_text()
    MANIFEST.write_text(text.replace("keep: {last: 1, every: 200}", ""))
    cli("run", MANIFEST)
    MANIFEST.write_text(text)
    cli("run", MANIFEST)
    ok("skip", MANIFEST, "cut-short", 5)
    ok("skip", MANIFEST, "cut-short-megatron", 5)
    ok("skip", MANIFEST, "gone", 50)
    shutil.rmtree(HOME / "state/nightly/logs")


def queue_tasks():
    """What `submit` hands to submitit, for each item that is done."""
    ledger = Ledger(manifest.load(MANIFEST))
    rows = {row.item.run.name: row for row in survey.take(ledger).rows if row.state == "done"}
    (HOME / "queued").mkdir()
    for run, row in rows.items():
        task = Task(row.item, attempts.begin(row, "queued", "lane"), HOME / "queued")
        (HOME / f"queued/{run}.pkl").write_bytes(pickle.dumps(task))


def store():
    """The manifest, the ledger and the receipts as they are, and all else in one archive."""
    with tarfile.open(PINNED / "checkpoints.tar.xz", "w:xz") as archive:
        for link in filter(Path.is_symlink, HOME.rglob("*")):
            archive.add(link, link.relative_to(HOME))
        for path in sorted(filter(Path.is_file, HOME.rglob("*"))):
            name = path.relative_to(HOME)
            if path.name in ("nightly.yaml", "ledger.json", "ckptjobs.json"):
                (PINNED / "project" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, PINNED / "project" / name)
            else:
                entry = tarfile.TarInfo(str(name))
                entry.size = path.stat().st_size
                with open(path, "rb") as file:
                    archive.addfile(entry, file)


def command_surface(command):
    options = import_module(COMMANDS[command]).Options
    found = {"flags": [], "switches": []}
    for name, field in options.model_fields.items():
        found["switches" if field.annotation is bool else "flags"] += options.flags_of(name)
    if command in JOBS:
        set_by_manifest = (options.input_field, options.output_field, options.force_field, "iteration", "dry_run")
        found["keywords"] = list(options.spellings())
        found["manifest_options"] = [key for key, name in options.spellings().items() if name not in set_by_manifest]
    return found


def parameters(function):
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def surface():
    public = {name: getattr(ckptjobs, name) for name in ckptjobs.__all__}
    opened = type(ckptjobs.open_checkpoint("base"))
    return {
        "commands": {command: command_surface(command) for command in COMMANDS},
        "names": ckptjobs.__all__,
        "functions": {name: parameters(value) for name, value in public.items() if inspect.isfunction(value)},
        "open_checkpoint": [name for name in dir(opened) if not name.startswith("_")],
        "status": json.loads(ok("status", MANIFEST, json=True).out),
        "inspect": json.loads(ok("inspect", "runs/megatron", json=True, tensors=True).out),
        "diff": json.loads(cli("diff", "base", "out/fsdp/0000300", json=True).out),
    }


if __name__ == "__main__":
    os.umask(0o022)
    HOME.mkdir()
    os.chdir(HOME)
    save_inputs()
    convert_prune_and_skip()
    queue_tasks()
    store()
    (PINNED / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    shutil.rmtree(HOME)
