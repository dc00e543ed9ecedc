"""`migrate` in one process: FSDP's layouts, hyperparameters, frozen parameters, refusals, and work done in parts."""

import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions

from ckptjobs import jobs
from ckptjobs.core.errors import Refusal
from ckptjobs.engine.execute import Context
from ckptjobs.formats import dcp_writer
from tests.helpers import assert_refused, assert_same_tensors, cli, ok, save_dcp, tiny_model
from tests.targets.migrate import adam
from tests.targets.migrate.saving import groups_of, save_legacy_run, slot_as_model, trained
from tests.trainers.megatron.models import MODELS
from tests.trainers.megatron.test_packed_experts import interleave
from tests.trainers.megatron.trainer import printed_flags
from tests.trainers.megatron.writer import save_megatron

_MOE = {"num_experts": 4, "moe_intermediate_size": 14, "num_experts_per_tok": 2}
KINDS = {
    "llama": ("llama", {}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "experts": ("qwen3_moe", _MOE),
    "transposed": ("gpt2", {"tie_word_embeddings": True}),
}


def new(kind="llama", seed=0):
    name, sizes = KINDS[kind]
    return tiny_model(name, seed, torch.float32, **sizes)


@pytest.fixture
def paths(tmp_path):
    def of(model):
        model.save_pretrained(tmp_path / "origin")
        return {"input_dir": tmp_path / "run", "output_dir": tmp_path / "out", "origin_hf_dir": tmp_path / "origin"}

    return of


def nested(model, optimizer, run):
    save_dcp(adam.state_of(model, optimizer), run)


def flattened(model, optimizer, run):
    state = adam.state_of(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    save_dcp({**state["model"], "optimizer": state["optimizer"]}, run / "step-3")


def in_its_own_folder(model, optimizer, run):
    state = adam.state_of(model, optimizer)
    save_dcp({"model_state": {"model": state["model"]}}, run / "iter_0000003" / "model")
    save_dcp({"optim_state": {"optim": state["optimizer"]}}, run / "iter_0000003" / "optimizer")


@pytest.mark.parametrize(
    ("kind", "save"), [("llama", flattened), ("tied", nested), ("experts", in_its_own_folder), ("transposed", nested)]
)
def test_an_fsdp_run_arrives_bit_for_bit_directly_and_by_way_of_megatron(paths, tmp_path, kind, save):
    model, optimizer = trained(new(kind))
    flags = paths(new(kind, seed=1))
    save(model, optimizer, flags["input_dir"])

    ok("migrate", **flags, to="dcp")
    ok("migrate", **flags | {"output_dir": tmp_path / "megatron"}, to="megatron", target_tp=2, target_pp=2)
    ok("migrate", **flags | {"input_dir": tmp_path / "megatron", "output_dir": tmp_path / "back"}, to="dcp")

    adam.assert_resumes_as(tmp_path / "out", model, optimizer, new(kind, seed=2))
    adam.assert_resumes_as(tmp_path / "back", model, optimizer, new(kind, seed=2))
    ok("diff", flags["input_dir"], tmp_path / "megatron", origin_hf_dir=flags["origin_hf_dir"], optimizer=True)


def test_flattened_ranges_of_an_older_megatron_become_whole_tensors(paths, tmp_path):
    model, optimizer = trained(new())
    flags, saved = paths(model), {}
    for slot, kind in {"master": "fp32_param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}.items():

        def flatten(state, _, kind=kind):
            """As two TP ranks would hold the last axis: the grid of chunks, and then each chunk's values."""
            for key, tensor in state["model"].items():
                halves = torch.stack([half.flatten() for half in tensor.chunk(2, -1)])
                saved[f"optimizer.state.{kind}.{key}"] = halves.view(*[1] * (tensor.ndim - 1), 2, -1)

        save_megatron(slot_as_model(model, optimizer, slot), tmp_path / slot, edit=flatten)
    common = {"optimizer": {"optimizer": {"param_groups": groups_of(optimizer)}}}
    weights = copy.deepcopy(model).bfloat16()
    save_megatron(weights, flags["input_dir"], common=common, edit=lambda state, _: state["model"].update(saved))

    ok("migrate", **flags, to="dcp")

    adam.assert_resumes_as(tmp_path / "out", model, optimizer, new(seed=2))


def test_a_frozen_parameter_keeps_its_values_and_gets_no_state(paths, tmp_path):
    def partly_frozen(seed):
        model = new(seed=seed)
        model.model.layers[1].self_attn.k_proj.requires_grad_(False)
        return model

    model, optimizer = trained(partly_frozen(0))
    flags = paths(model)
    nested(model, optimizer, flags["input_dir"])

    assert "with model.layers.1.self_attn.k_proj.weight frozen" in ok("migrate", **flags, to="dcp").out

    adam.assert_resumes_as(tmp_path / "out", model, optimizer, partly_frozen(2))
    flags |= {"output_dir": tmp_path / "megatron", "to": "megatron"}
    frozen = "the freezing of decoder.layers.1.self_attention.linear_qkv.weight"
    assert_refused(cli("migrate", **flags), frozen, "--allow-hyperparameter-changes")
    assert frozen in ok("migrate", **flags, allow_hyperparameter_changes=True).out


@pytest.mark.parametrize(
    ("kind", "norms", "mention"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.0, "lr": 0.5}, "lr 0.5"),
        (torch.optim.AdamW, {}, "weight_decay 0.07"),
        (torch.optim.Adam, {"weight_decay": 0.0}, "as a part of the gradient"),
    ],
)
def test_another_next_step_is_refused_for_megatron_and_fsdp_takes_the_same_one(paths, tmp_path, kind, norms, mention):
    def built(model, kind):
        groups = [{"params": [param for param in model.parameters() if param.ndim == axes]} for axes in (2, 1)]
        return kind([groups[0], groups[1] | norms], **adam.SETTINGS)

    model, other = new(), new(seed=2)
    optimizer, flags = adam.step_towards_zero(built(model, kind)), paths(model)
    nested(model, optimizer, flags["input_dir"])

    assert_refused(cli("migrate", **flags, to="megatron"), mention, "--allow-hyperparameter-changes")
    assert not (tmp_path / "out").exists()

    advised = getattr(torch.optim, re.search(r"torch\.optim\.(\w+)", ok("migrate", **flags, to="dcp").out)[1])
    resumed = adam.resume(other, built(other, advised), tmp_path / "out")
    assert_same_tensors(
        *(adam.tensors_of(m, adam.step_towards_zero(o)) for m, o in ((other, resumed), (model, optimizer)))
    )


def test_an_optimizer_that_was_built_from_named_parameters_resumes(paths, tmp_path):
    def built(model):
        return torch.optim.AdamW([{"params": model.named_parameters(), "milestones": [3, 9]}], **adam.SETTINGS)

    model, other = new(), new(seed=2)
    optimizer, flags = adam.step_towards_zero(built(model)), paths(model)
    nested(model, optimizer, flags["input_dir"])

    ok("migrate", **flags, to="dcp")

    resumed = adam.resume(other, built(other), tmp_path / "out")
    assert_same_tensors(adam.tensors_of(other, resumed), adam.tensors_of(model, optimizer))
    assert resumed.param_groups[0]["param_names"] == optimizer.param_groups[0]["param_names"]


def test_in_and_out_suffice_and_the_run_stays_with_its_trainer_unless_told(paths, tmp_path):
    model, optimizer = trained(new())
    origin = paths(model)["origin_hf_dir"]
    nested(model, optimizer, tmp_path / "run")

    ok("migrate", tmp_path / "run", tmp_path / "fsdp", origin_hf_dir=origin)
    ok("migrate", tmp_path / "run", tmp_path / "megatron", origin_hf_dir=origin, target_tp=2)
    ok("migrate", tmp_path / "megatron", tmp_path / "again")
    ok("migrate", tmp_path / "again", tmp_path / "back", origin_hf_dir=origin, to="dcp")

    assert json.loads(ok("inspect", tmp_path / "again", json=True).out)["tp"] == 2
    for folder in ("fsdp", "back"):
        adam.assert_resumes_as(tmp_path / folder, model, optimizer, new(seed=2))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("own", "last_rate"), [({}, 4e-3), ({"lr_decay_style": "cosine", "min_lr": 1e-4}, 1e-4)])
@pytest.mark.slow
def test_the_printed_flags_hold_the_rate_and_a_schedule_after_them_takes_effect(paths, tmp_path, own, last_rate):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    model, optimizer = trained(new())
    nested(model, optimizer, tmp_path / "run")
    flags = printed_flags(ok("migrate", **paths(model), to="megatron", consumed_samples=4).out) | own
    saved = torch.load(tmp_path / "out/iter_0000003/common.pt", weights_only=False)
    loaded = SimpleNamespace(param_groups=saved["optimizer"]["optimizer"]["param_groups"])

    schedule = OptimizerParamScheduler(
        loaded,
        init_lr=0.0,
        max_lr=flags["lr"],
        min_lr=flags.get("min_lr", 0.0),
        lr_warmup_steps=0,
        lr_decay_steps=100,
        lr_decay_style=flags.get("lr_decay_style", "linear"),
        wd_incr_steps=100,
        start_wd=flags["weight_decay"],
        end_wd=flags["weight_decay"],
        wd_incr_style="constant",
        use_checkpoint_opt_param_scheduler="use_checkpoint_opt_param_scheduler" in flags,
        override_opt_param_scheduler="override_opt_param_scheduler" in flags,
    )
    schedule.load_state_dict(saved["opt_param_scheduler"])
    schedule.step(96)

    assert [group["lr"] for group in loaded.param_groups] == pytest.approx([last_rate] * 2)


@pytest.mark.parametrize("rows", ["halves", "interleaved"])
def test_a_run_with_interleaved_gate_and_up_rows_moves(paths, tmp_path, rows):
    model, optimizer = trained(tiny_model("qwen3_moe", 0, torch.float32, **_MOE | {"moe_intermediate_size": 16}))
    flags, slots = paths(model), {}
    as_saved = interleave if rows == "interleaved" else lambda *_: None
    for slot, kind in {"master": "param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}.items():

        def keep(state, rank, kind=kind):
            as_saved(state, rank)
            slots.update({f"optimizer.state.{kind}.{key}": tensor for key, tensor in state["model"].items()})

        save_megatron(slot_as_model(model, optimizer, slot), tmp_path / slot, edit=keep)

    def with_slots(state, rank):
        as_saved(state, rank)
        state["model"].update(slots)

    common = {"optimizer": {"optimizer": {"param_groups": groups_of(optimizer)}}, "checkpoint_version": 3.1}
    saved = {"args": {"moe_mlp_glu_interleave_size": 4}, "common": common, "edit": with_slots}
    save_megatron(copy.deepcopy(model).bfloat16(), flags["input_dir"], **saved)
    assert_refused(cli("migrate", **flags, to="dcp"), "--glu-rows")

    ok("migrate", flags["input_dir"], tmp_path / "wider", target_tp=2, glu_rows=rows)

    for source in (flags["input_dir"], tmp_path / "wider"):
        ok("migrate", **flags | {"input_dir": source}, to="dcp", glu_rows=rows, force=True)
        adam.assert_resumes_as(tmp_path / "out", model, optimizer, type(model)(model.config))


def test_groups_that_megatron_cannot_say_are_named_and_diff_shows_them(paths, tmp_path):
    model = new()
    queries = [layer.self_attn.q_proj.weight for layer in model.model.layers]
    others = [param for param in model.parameters() if param not in set(queries)]
    optimizer = torch.optim.AdamW([{"params": queries, "lr": 0.5}, {"params": others}], **adam.SETTINGS)
    flags = paths(model)
    nested(model, adam.step_towards_zero(optimizer), flags["input_dir"])

    result = ok("migrate", **flags, to="megatron", consumed_samples=64, allow_hyperparameter_changes=True)

    assert "lr 0.5 for decoder.layers.0.self_attention.linear_qkv.weight" in result.out
    assert "weight_decay 0.07 for decoder." in result.out and "consumed samples" not in result.out
    printed = printed_flags(result.out[result.out.index(":\n  --") :])
    assert (printed["lr"], printed["adam_beta1"], printed["weight_decay"]) == (4e-3, 0.8, 0.07)
    common = torch.load(tmp_path / "out" / "iter_0000001" / "common.pt", weights_only=False)
    assert common["opt_param_scheduler"]["num_steps"] == common["args"].consumed_train_samples == 64
    shown = cli("diff", flags["input_dir"], tmp_path / "out", origin_hf_dir=flags["origin_hf_dir"], optimizer=True)
    assert shown.status == 1 and "model.norm.weight:weight_decay: 0.07 against 0.0" in shown.out


def test_diff_finds_a_changed_moment_and_another_step(tmp_path):
    model, optimizer = trained(new())
    nested(model, optimizer, tmp_path / "a")
    optimizer.state[model.lm_head.weight]["exp_avg_sq"][3, 4] += 1
    for state in optimizer.state.values():
        state["step"] += 1
    nested(model, optimizer, tmp_path / "b")

    result = cli("diff", tmp_path / "a", tmp_path / "b", optimizer=True, json=True)

    assert [row["name"] for row in json.loads(result.out)["differences"]] == ["step", "model.lm_head.weight:exp_avg_sq"]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda params: torch.optim.SGD(params, momentum=0.9), "SGD"),
        (lambda params: torch.optim.AdamW(params, amsgrad=True), "AMSGrad"),
        *((getattr(torch.optim, name), name) for name in ("RAdam", "NAdam", "Adamax", "Adafactor", "RMSprop")),
    ],
)
def test_another_optimizer_is_refused_by_its_name(paths, make, name):
    model = new()
    flags = paths(model)
    nested(model, adam.step_towards_zero(make(list(model.parameters()))), flags["input_dir"])

    assert_refused(cli("migrate", **flags, to="dcp"), f"its optimizer is {name}")
    assert f"cannot be moved: its optimizer is {name}" in ok("inspect", flags["input_dir"]).out


def test_a_family_that_computes_values_moves_only_within_its_trainer(paths, tmp_path):
    model, optimizer = trained(MODELS["qwen3_next"].build())
    flags = paths(model)
    nested(model, optimizer, flags["input_dir"])

    family = tmp_path / "family.yaml"
    family.write_text("extends: qwen3_next\nvalues: {own_delta_net: true}\n")

    assert_refused(cli("migrate", **flags, to="megatron", family=family), "computes", "linear_attn.norm.weight")
    ok("migrate", **flags, to="dcp")
    adam.assert_resumes_as(tmp_path / "out", model, optimizer, MODELS["qwen3_next"].build())


def test_what_holds_no_adam_with_names_and_one_step_is_refused(paths, tmp_path):
    model, optimizer = trained(new())
    flags = paths(model)

    def refused(state, *mentions):
        run = save_dcp(state, tmp_path / mentions[0])
        assert_refused(cli("migrate", **flags | {"input_dir": run}, to="dcp"), *mentions)

    refused({"model": model.state_dict()}, "no optimizer state")
    refused({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "numbers its parameters")
    optimizer.state[model.lm_head.weight]["step"] += 2
    refused(adam.state_of(model, optimizer), "different numbers of steps", "3, 5")
    assert_refused(cli("migrate", **flags | {"input_dir": flags["origin_hf_dir"]}, to="dcp"), "no optimizer state")
    assert_refused(cli("migrate", **flags, to="dcp", target_tp=2), "--target-tp")


@pytest.fixture
def many_files(monkeypatch):
    monkeypatch.setattr(dcp_writer, "_FILE_BYTES", 60_000)


def in_parts(flags, tasks):
    """As the tasks of an array do, and then the one that publishes. Gives how many of them refused."""
    refusals = 0
    for share in [*((task, tasks) for task in range(tasks)), None]:
        try:
            jobs.run("migrate", jobs.options_of("migrate").of(flags), Context(share))
        except Refusal as refusal:
            assert "the masters do not match" in refusal.cause
            refusals += 1
    return refusals


def test_an_array_of_tasks_writes_the_same_run(paths, tmp_path, many_files):
    model, optimizer = trained(new())
    flags = paths(model)
    save_legacy_run(model, optimizer, flags["input_dir"])

    assert in_parts(flags | {"to": "dcp"}, tasks=3) == 0

    assert len(list((tmp_path / "out").glob("*.distcp"))) > 3
    adam.assert_resumes_as(tmp_path / "out", model, optimizer, new(seed=2))


@pytest.mark.parametrize("to", ["dcp", "megatron"])
@pytest.mark.parametrize("place", [0, 7000, -2100])
def test_one_master_that_is_one_step_off_stops_every_way_to_an_output(paths, tmp_path, many_files, to, place):
    def spoil(buffer):
        buffer["param"].view(torch.int32)[place] += 1 << 16

    model, optimizer = trained(new())
    flags = paths(model) | {"to": to}
    save_legacy_run(model, optimizer, flags["input_dir"], spoil=spoil)

    assert in_parts(flags, tasks=3) >= 2  # a task, and then the one that would publish
    assert_refused(cli("migrate", **flags), "the masters do not match")
    assert not (tmp_path / "out").exists()


def test_a_manifest_takes_a_list_of_degrees(paths, tmp_path):
    model, optimizer = trained(new())
    flags = paths(model)
    save_legacy_run(model, optimizer, flags["input_dir"])
    run = {
        "job": "migrate",
        "input": "run",
        "output": "tp{target_tp}",
        "target_tp": [1, 4],
        "options": {"to": "megatron"},
    }
    (tmp_path / "m.yaml").write_text(json.dumps({"version": 1, "runs": {"wider": run}}))

    ok("run", tmp_path / "m.yaml")

    for tp in (1, 4):
        assert json.loads(ok("inspect", tmp_path / f"tp{tp}", json=True).out)["tp"] == tp
        ok("migrate", **flags | {"input_dir": tmp_path / f"tp{tp}"}, to="dcp", force=True)
        adam.assert_resumes_as(tmp_path / "out", model, optimizer, new(seed=2))
