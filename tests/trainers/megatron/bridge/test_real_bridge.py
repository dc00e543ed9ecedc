"""Each family against Megatron-Bridge's own mapping, on two CPU ranks.

Bridge imports a Hugging Face model and Megatron saves it. What we make of that save must be the model's values, and
what we make of the model must load into Megatron as the values that Bridge gave it.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from tests.helpers import cli, hf_weights, ok
from tests.trainers.megatron.bridge.models import BRIDGED, INSTALLED
from tests.trainers.megatron.origins import assert_same_model_without_origin, is_text
from tests.trainers.megatron.test_writing import rank_files

FORMATS = ["torch_dist", "legacy"]
RUNS = [(name, degree) for name, model in BRIDGED.items() for degree in model.degrees]
_DEGREE_ARGS = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size"}
_DEGREE_ARGS |= {"ep": "expert_model_parallel_size"}


def _task(root, name, degree):
    """Write our two checkpoints of the model, and describe what the ranks are to do."""
    model, home = BRIDGED[name], root / name / degree
    home.mkdir()
    flags = {"input_dir": root / name / "hf", f"target_{degree}": 2}
    flags["allow_incomplete_flags"] = name in ("deepseek_v3", "ernie4_5_moe", "exaone_moe")
    if model.layout:
        flags["family"] = home / "family.yaml"
        flags["family"].write_text(yaml.safe_dump({"extends": model.kind, "values": dict.fromkeys(model.layout, True)}))
    results = {kind: cli("hf-to-megatron", output_dir=home / f"our {kind}", format=kind, **flags) for kind in FORMATS}
    (home / "refusals.json").write_text(json.dumps([result.err for result in results.values() if result.status]))
    return {
        "home": str(home),
        "hf": str(root / name / "hf"),
        "ours": [str(home / f"our {kind}") for kind, result in results.items() if not result.status],
        "degrees": {_DEGREE_ARGS[degree]: 2},
        **{key: getattr(model, key) for key in ("folder", "published", "settings")},
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    """Only the models of the chosen tests are built."""
    assert INSTALLED.is_dir(), "`make test` installs Megatron-Bridge"
    root = tmp_path_factory.mktemp("bridge")
    chosen = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    tasks = {}
    for name in filter(chosen.__contains__, BRIDGED):
        BRIDGED[name].save(root / name)
        tasks.setdefault(BRIDGED[name].release, []).extend(_task(root, name, x) for x in BRIDGED[name].degrees)
    for release, its_tasks in tasks.items():
        (root / f"{release}.json").write_text(json.dumps(its_tasks))
        paths = os.pathsep.join(str(INSTALLED / one) for one in (release, "0.8.0"))  # the newer has megatron-core
        command = [sys.executable, "-m", "tests.trainers.megatron.bridge.ranks", root / f"{release}.json"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, cwd=request.config.rootpath, timeout=1200)
    return root


def assert_same_values(got, want):
    """Megatron holds some tensors in a wider dtype, such as a router's bias, and they keep it."""
    assert sorted(got) == sorted(want)
    for name in want:
        assert torch.equal(got[name].double(), want[name].double()), name


@pytest.mark.parametrize(("name", "degree"), RUNS)
def test_megatron_loads_what_we_write_as_the_values_that_bridge_imports(root, name, degree):
    for file in ("refusals.json", "faults_0.json", "faults_1.json"):
        faults = json.loads((root / name / degree / file).read_text())
        assert not faults, "\n".join(faults)


@pytest.mark.parametrize(("name", "degree"), RUNS)
def test_what_bridge_saves_becomes_transformers_values(root, name, degree, tmp_path):
    origin = root / name / "hf"
    for kind in FORMATS:
        flags = {"hf_checkpoint": origin, "output_dir": tmp_path / kind}
        ok("megatron-to-hf", load=root / name / degree / kind, allow_origin_mismatch=BRIDGED[name].overrules, **flags)
        assert_same_values(hf_weights(tmp_path / kind), hf_weights(origin))


@pytest.mark.parametrize("name", BRIDGED)
def test_the_origin_suffices_without_a_run_config_under_either_naming(root, name, tmp_path):
    for kind in FORMATS:
        saved = root / name / BRIDGED[name].degrees[0] / kind
        run = shutil.copytree(saved, tmp_path / kind, ignore=shutil.ignore_patterns("run_config.yaml"))
        origin = root / name / "as transformers saves it"
        flags = {"drop": "mtp.*", "force": True, "allow_origin_mismatch": name == "ernie4_5_moe"}
        ok("megatron-to-hf", load=run, hf_checkpoint=origin, output_dir=tmp_path / "out", **flags)
        assert_same_values(hf_weights(tmp_path / "out"), hf_weights(origin))


@pytest.mark.parametrize("name", BRIDGED)
def test_resharding_without_an_origin_gives_the_ranks_that_megatron_saved(root, name, tmp_path):
    home = root / name / BRIDGED[name].degrees[0]
    layout = {"format": "legacy", "transformer_impl": "transformer_engine"}
    ok("megatron-reshard", input_dir=home / "torch_dist", output_dir=tmp_path / "out", **layout)
    ours, theirs = rank_files(tmp_path / "out"), rank_files(home / "legacy")
    assert ours.keys() == theirs.keys()
    for rank in theirs:
        got, want = (
            {_newest(key): t for key, t in side[rank]["model"].items() if t is not None and "_extra_state" not in key}
            for side in (ours, theirs)
        )
        assert_same_values(got, want)


def _newest(name):
    return name.replace(".transformer_layer.", ".mtp_model_layer.")


@pytest.mark.parametrize("name", [name for name, model in BRIDGED.items() if is_text(model.kind)])
def test_without_an_origin_the_export_has_the_same_logits(root, name, tmp_path):
    model, home = BRIDGED[name], root / name / BRIDGED[name].degrees[0]
    origin = root / name / "as transformers saves it"
    flags = {"model_type": model.kind, "allow_origin_mismatch": name == "ernie4_5_moe"}
    assert_same_model_without_origin(home / "our torch_dist", origin, tmp_path / "from args", **flags)
    if not model.overrules:
        assert_same_model_without_origin(home / "torch_dist", origin, tmp_path / "from run_config")
