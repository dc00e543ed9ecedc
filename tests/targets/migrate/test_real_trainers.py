"""Runs that real megatron-core and FSDP2 trained and saved on four CPU ranks, moved, and resumed by the real thing."""

import json
import shutil
import traceback
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

from tests.helpers import assert_refused, assert_same_tensors, cli, ok, on_ranks, tiny_model
from tests.targets.migrate import adam, megatron_run
from tests.targets.migrate.megatron_run import SAMPLES_A_STEP, Run
from tests.trainers.megatron.models import MODELS
from tests.trainers.megatron.trainer import printed_flags

pytestmark = pytest.mark.xdist_group("migrate")

STEPS = 2
ENGINE = {"transformer_impl": "transformer_engine"}
GROUPED = ENGINE | {"moe_grouped_gemm": True}
BUCKETS = {"overlap_grad_reduce": True, "ddp_bucket_size": 1500}
VIRTUAL = {"virtual_pipeline_model_parallel_size": 2}
PLAIN = {"use_distributed_optimizer": False}
REMAINDERS = {"use_precision_aware_optimizer": True}
FLAT, GATHERED = "dp_reshardable", "dp_zero_gather_scatter"


@dataclass
class Case:
    model: str
    form: str
    degrees: dict
    flags: dict = field(default_factory=dict)

    @property
    def tiny(self):
        """With four layers, which two stages can take in two turns."""
        tiny = MODELS[self.model]
        if "n_positions" in tiny.sizes:  # megatron-core 0.16 cannot save a bucket that ends in a gap
            tiny = replace(tiny, sizes=tiny.sizes | {"n_positions": 32})
        return tiny if tiny.mtp else replace(tiny, sizes=tiny.sizes | {"num_hidden_layers": 4})

    @property
    def dtype(self):
        if self.flags.get("fp16"):
            return torch.float16
        return torch.bfloat16 if self.flags.get("bf16", True) else torch.float32


TP, PP, EP = {"target_tp": 2}, {"target_pp": 2}, {"target_ep": 2}
CASES = {
    "buckets": Case("llama with biases", FLAT, TP, BUCKETS),
    "remainders": Case("qwen3", FLAT, TP, ENGINE | REMAINDERS),
    "gathered remainders": Case("qwen3", GATHERED, TP, ENGINE | REMAINDERS),
    "legacy buckets": Case("qwen3", "legacy", TP, BUCKETS),
    "float16, not distributed": Case("qwen2", "torch_dist", TP, PLAIN | {"bf16": False, "fp16": True}),
    "wrongly saved": Case("qwen3", "fully_reshardable", TP, BUCKETS),
    "learned positions": Case("gpt2", FLAT, PP, ENGINE),
    "gathered and tied": Case("qwen2", GATHERED, PP, BUCKETS),
    "uneven stages": Case("qwen3_moe", FLAT, PP, GROUPED | {"decoder_last_pipeline_num_layers": 1}),
    "legacy, float32, not distributed": Case("qwen2", "legacy", PP, PLAIN | {"bf16": False}),
    "virtual and tied": Case("qwen2", FLAT, PP, ENGINE | VIRTUAL | BUCKETS),
    "legacy virtual": Case("qwen2", "legacy", PP, VIRTUAL | BUCKETS),
    "pipeline layout": Case("qwen3", FLAT, PP, VIRTUAL | {"pipeline_model_parallel_layout": "E|(t|)*1t*2|tL"}),
    "reshardable": Case("qwen3_moe", "fully_reshardable", TP | EP),
    "shared experts": Case("qwen2_moe", FLAT, TP | EP, BUCKETS),
    "experts with biases": Case("gpt_oss", FLAT, TP | EP, GROUPED),
    "latent attention": Case("kimi_k2", FLAT, TP | EP),
    "legacy experts": Case("mixtral", "legacy", TP | EP, BUCKETS),
    "legacy experts, not distributed": Case("mixtral", "legacy", TP | EP, PLAIN),
    "latent attention and MTP": Case("deepseek_v3", GATHERED, PP | EP, GROUPED),
    "gathered, with MTP": Case("glm4_moe", GATHERED, PP | EP, BUCKETS),
}
MOVABLE = [name for name in CASES if name != "wrongly saved"]


def on_first_rank(job, **flags):
    """The flags that the job prints, or None if it refuses."""
    result = [cli(job, **flags) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return None if result[0].status else printed_flags(result[0].out[result[0].out.index(":\n  --") :])


def saved_and_resumed(home, case, flags):
    """What this rank's optimizer held at the save, and what a new one holds after loading the resharded save."""
    run = Run(flags).load(home / "start", with_optimizer=False)
    for _ in range(STEPS):
        run.step_towards_zero()
    twin = run
    if not run.flags["use_distributed_optimizer"]:  # the output is for the distributed one, which takes the same steps
        twin = Run(flags | {"use_distributed_optimizer": True}).load(home / "start", with_optimizer=False)
        for _ in range(STEPS):
            twin.step_towards_zero()
    run.save(home / "run", case.form)
    if not on_first_rank("megatron-reshard", input_dir=home / "run", output_dir=home / "resharded"):
        return None
    resumed = Run(flags | {"use_distributed_optimizer": True, "lr": 1.0, "adam_eps": 1.0}).load(home / "resharded")
    return twin.held(), resumed.held(), resumed.scheduler.state_dict() == run.scheduler.state_dict()


def batches(first, stop):
    """Sequences that count up by a stride, which a model can learn."""
    drawn = [
        torch.randint(256, (SAMPLES_A_STEP, 1), generator=torch.Generator().manual_seed(n)) for n in range(first, stop)
    ]
    return [(starts % 16 + 3 * torch.arange(13)) % 256 for starts in drawn]


def with_fsdp(origin):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = transformers.AutoModelForCausalLM.from_pretrained(origin, attn_implementation="eager")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, adam.adamw(model)


def train_with_fsdp(model, optimizer, data):
    history = []
    for batch in data:
        mine = batch.chunk(dist.get_world_size())[dist.get_rank()]
        loss = torch.nn.functional.cross_entropy(model(mine[:, :-1]).logits.flatten(0, 1), mine[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        history.append(float(loss) / dist.get_world_size())
    return history


def stories(home, flags, under_fsdp):
    """The losses of steps 5 to 8, by where the run began and where it went on."""
    early, late, origin, losses = batches(0, 4), batches(4, 8), home / "hf", {}
    flags = flags | {"lr_decay_style": "constant"}
    (model, optimizer), resumed = under_fsdp
    run = Run(flags).load(home / "start", with_optimizer=False)
    run.train(early)
    run.save(home / "megatron", FLAT)
    losses["megatron", "never moved"] = run.train(late)
    train_with_fsdp(model, optimizer, early)
    dcp.save(adam.state_of(model, optimizer), checkpoint_id=home / "fsdp")
    losses["fsdp", "never moved"] = train_with_fsdp(model, optimizer, late)

    for source in ("megatron", "fsdp"):
        paths = {"input_dir": home / source, "origin_hf_dir": origin, "output_dir": home / f"{source} at PP 2"}
        printed = on_first_rank("migrate", **paths, to="megatron", target_tp=1, target_pp=2)
        printed = printed if source == "fsdp" else flags | printed
        losses[source, "megatron"] = Run(printed).load(printed["load"]).train(late)
        losses[source, "dropped"] = Run(printed).load(printed["load"], with_optimizer=False).train(late)
    if dist.get_rank() == 0:
        ok("migrate", input_dir=home / "megatron", output_dir=home / "to fsdp", origin_hf_dir=origin, to="dcp")
    dist.barrier()
    losses["megatron", "fsdp"] = train_with_fsdp(resumed[0], adam.resume(*resumed, home / "to fsdp"), late)
    return losses


def work(root, flags):
    # These come first: with torch patched for Megatron, `from_pretrained` leaves the rotary frequencies unset.
    under_fsdp = [with_fsdp(root / "stories" / "hf") for _ in range(2)]
    manager, results = megatron_run.patch(), {}
    try:
        for name in flags:
            if name == "stories":
                results[name] = stories(root / name, flags[name], under_fsdp)
            else:
                results[name] = saved_and_resumed(root / name, CASES[name], flags[name])
    except Exception:
        raise RuntimeError(f"{name}: {traceback.format_exc()}") from None
    finally:
        manager.shutdown()
    return results


@dataclass
class Outcome:
    root: object
    ranks: list


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")

    def started(name, **degrees):
        return printed_flags(
            ok("hf-to-megatron", input_dir=root / name / "hf", output_dir=root / name / "start", **degrees).out
        )

    sizes = {"vocab_size": 256, "num_hidden_layers": 2, "pad_token_id": None}  # transformers trains no padding row
    tiny_model(dtype=torch.float32, **sizes).save_pretrained(root / "stories" / "hf")
    flags = {"stories": started("stories", **TP)}
    for name, case in CASES.items():
        case.tiny.save(root / name / "hf")
        flags[name] = started(name, **case.degrees) | {"bf16": True} | case.flags
    return Outcome(root, on_ranks(4, work, root, flags))


@pytest.mark.parametrize(("source", "target"), [("megatron", "megatron"), ("megatron", "fsdp"), ("fsdp", "megatron")])
def test_a_moved_run_has_the_losses_of_one_that_never_moved(outcome, source, target):
    losses = outcome.ranks[0]["stories"]
    stayed = losses[source, "never moved"]
    assert losses[source, target] == pytest.approx(stayed, abs=2e-5)
    assert abs(losses[source, "dropped"][-1] - stayed[-1]) > 2e-3


@pytest.mark.parametrize("name", MOVABLE)
def test_megatron_gets_back_each_bit_of_its_optimizer_on_each_rank(outcome, name):
    for results in outcome.ranks:
        assert results[name], cli(
            "megatron-reshard", input_dir=outcome.root / name / "run", output_dir=outcome.root / "x"
        ).err
        saved, loaded, same_schedule = results[name]
        assert saved and saved.keys() == loaded.keys() and same_schedule
        for key, (tensors, settings) in saved.items():
            assert_same_tensors(loaded[key][0], tensors)
            assert loaded[key][1] == settings


def migrated(outcome, name, out, **flags):
    home = outcome.root / name
    return cli(
        "migrate", **{"input_dir": home / "run", "origin_hf_dir": home / "hf", "to": "dcp", **flags}, output_dir=out
    )


@pytest.mark.parametrize("name", [name for name in MOVABLE if not CASES[name].tiny.called])
def test_fsdp_gets_the_state_of_the_same_steps_taken_on_transformers_model(outcome, name, tmp_path):
    case = CASES[name]
    model = case.tiny.build()
    for param in model.parameters():
        param.data = param.data.to(case.dtype).float()
    optimizer = adam.adamw(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - 7 / 8 * step * SAMPLES_A_STEP / 400)
    for _ in range(STEPS):
        adam.step_towards_zero(optimizer, case.dtype)
        schedule.step()

    result = migrated(outcome, name, tmp_path / "out")
    if case.tiny.mtp:
        assert_refused(result, "no parameters in transformers", "--allow-hyperparameter-changes")
        result = migrated(outcome, name, tmp_path / "out", allow_hyperparameter_changes=True)

    assert result.status == 0, result.err
    other = case.tiny.build()
    loaded = adam.resume(other, adam.adamw(other, lr=1.0), tmp_path / "out")
    torch.testing.assert_close(adam.tensors_of(other, loaded), adam.tensors_of(model, optimizer), rtol=1e-5, atol=1e-8)
    for got, wanted in zip(adam.settings_of(loaded), adam.settings_of(optimizer), strict=True):
        assert got == wanted | {"lr": pytest.approx(wanted["lr"])}


@pytest.mark.parametrize("to", ["dcp", "megatron"])
def test_what_megatron_saved_from_the_wrong_offsets_is_refused(outcome, tmp_path, to):
    assert_refused(migrated(outcome, "wrongly saved", tmp_path / "out", to=to), "the masters do not match")
    assert not (tmp_path / "out").exists()


def with_args(outcome, name, folder, **changes):
    """A copy of the run. None takes an argument out."""
    shutil.copytree(outcome.root / name / "run", folder)
    for path in (*folder.glob("*/common.pt"), *folder.glob("*/*/model_optim_rng.pt")):
        saved = torch.load(path, weights_only=False)
        vars(saved["args"]).update(changes)
        torch.save(saved, path)
    return folder


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("buckets", ENGINE),
        ("remainders", {"transformer_impl": "local"}),
        ("gathered and tied", ENGINE),
        ("legacy buckets", {"ddp_bucket_size": 900}),
        ("uneven stages", {"moe_grouped_gemm": False}),
        ("uneven stages", {"decoder_last_pipeline_num_layers": None}),
        ("virtual and tied", {"virtual_pipeline_model_parallel_size": None}),
        ("pipeline layout", {"pipeline_model_parallel_layout": "E|t|t|ttL"}),
        ("buckets", {"tensor_model_parallel_size": 1}),
    ],
)
def test_args_that_give_another_order_are_refused(outcome, tmp_path, name, changes):
    run = with_args(outcome, name, tmp_path / "run", **changes)
    assert_refused(cli("megatron-reshard", input_dir=run, output_dir=tmp_path / "out"), "the masters do not match")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["buckets", "gathered and tied", "uneven stages", "shared experts"])
def test_the_masters_choose_the_order_where_the_args_do_not_say(outcome, tmp_path, name):
    run = with_args(outcome, name, tmp_path / "run", transformer_impl=None, moe_grouped_gemm=None)
    ok("megatron-reshard", input_dir=run, output_dir=tmp_path / "out")
    ok("diff", tmp_path / "out", outcome.root / name / "resharded", optimizer=True)


@pytest.mark.parametrize(
    ("name", "changes", "mention"),
    [
        ("remainders", {"transformer_impl": None}, "remainders"),
        ("buckets", {"optimizer": "muon"}, "muon"),
        ("buckets", {"fp8_param_gather": True}, "FP8"),
    ],
)
def test_what_cannot_be_proven_or_is_not_adam_is_refused_by_name(outcome, tmp_path, name, changes, mention):
    run = with_args(outcome, name, tmp_path / "run", **changes)
    assert_refused(cli("megatron-reshard", input_dir=run, output_dir=tmp_path / "out"), mention)
    assert "cannot be moved" in ok("inspect", run).out


def test_the_receipt_says_what_was_printed_and_how_the_order_was_shown(outcome, tmp_path):
    for name, proof in {"buckets": "rounds to its weight", "remainders": "chunks' sizes"}.items():
        result = migrated(outcome, name, tmp_path / name, to="megatron", target_tp=1)
        facts = json.loads((tmp_path / name / "ckptjobs.json").read_text())["details"]["optimizer"]
        assert proof in facts["proof"] and facts["step"] == STEPS
        assert "the random state" in facts["not_carried"] and all(what in result.out for what in facts["not_carried"])
        assert printed_flags("  " + facts["resume"]) == printed_flags(result.out[result.out.index(":\n  --") :])
        args = torch.load(next((tmp_path / name).glob("*/common.pt")), weights_only=False)["args"]
        assert args.consumed_train_samples == STEPS * SAMPLES_A_STEP and args.no_save_rng


def test_the_legacy_format_takes_only_weights(outcome, tmp_path):
    flags = {"input_dir": outcome.root / "legacy buckets" / "run", "output_dir": tmp_path / "out", "format": "legacy"}
    assert_refused(cli("megatron-reshard", **flags), "torch_dist", "--drop-optimizer")
    assert "--no-load-optim" in ok("megatron-reshard", **flags, drop_optimizer=True).out


def test_inspect_names_the_form_and_diff_compares_across_trainers(outcome, tmp_path):
    home = outcome.root / "shared experts"
    assert json.loads(ok("inspect", home / "run", json=True).out)["optimizer"] == {
        "movable": True,
        "form": FLAT,
        "step": STEPS,
        "groups": 2,
    }
    assert migrated(outcome, "shared experts", tmp_path / "out").status == 0
    ok("diff", home / "run", tmp_path / "out", origin_hf_dir=home / "hf", optimizer=True)
    assert cli("diff", home / "run", tmp_path / "out", origin_hf_dir=home / "hf").status == 1  # bfloat16 and masters
