import enum
import shutil
import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptjobs
from ckptjobs.trainers import runs
from tests.helpers import assert_refused, assert_same_bits, assert_same_tensors, cli, ok, snapshot, swap
from tests.trainers.megatron_llm.comparing import as_torch, assert_same_trees
from tests.trainers.megatron_llm.saving import TRACKER, Model, load_trees, rank_trees, save_megatron_llm, save_trees

QKV = "layers.0.self_attention.query_key_value."


def permute(source, **flags):
    return cli("permute-qkv", input_dir=source, output_dir=source.parent / "out", **flags)


def assert_trees(result, folder, want):
    assert result.status == 0, result.err
    assert_same_trees(load_trees(folder), want)


def encoder(tree):
    return tree["model"]["language_model"]["encoder"]


@pytest.mark.parametrize("revert", [False, True])
@pytest.mark.parametrize(
    ("sizes", "saving"),
    [
        ({}, {"tp": 2, "pp": 2}),
        ({}, {"optimizer": "adam"}),
        ({"dtype": torch.float16, "bias": False}, {"tp": 4, "optimizer": "adam"}),
        ({"dtype": torch.float32}, {"pp": 2, "optimizer": "sgd"}),
        ({"groups": 1}, {"pp": 2, "virtual": 2, "optimizer": "adam"}),
        ({"groups": 8, "tied": True}, {"tp": 2, "pp": 2, "optimizer": "adam"}),
        ({"layers": 12}, {"virtual": 12, "optimizer": "sgd"}),
    ],
)
def test_the_result_is_what_training_in_the_other_order_would_have_saved(tmp_path, sizes, saving, revert):
    model = Model(**sizes)
    source = save_trees(rank_trees(model, pairs=revert, **saving), tmp_path / "a run's checkpoints")
    before = snapshot(source)

    assert_trees(permute(source, revert=revert), tmp_path / "out", rank_trees(model, pairs=not revert, **saving))

    assert snapshot(source) == before


def scores(model, weight, bias, x, pairs):
    """Attention scores of each query head, under the trainer's rotary embedding or under Hugging Face's."""
    heads = (x @ weight.double().T + bias).unflatten(1, (-1, model.heads // model.groups + 2, model.head))
    first, second = (heads[..., 0::2], heads[..., 1::2]) if pairs else heads.chunk(2, -1)
    angles = torch.arange(len(x))[:, None, None, None] * 0.7 ** torch.arange(model.head // 2).double()
    turned = torch.complex(first, second) * torch.exp(1j * angles)
    return torch.einsum("sgqd,tgd->gqst", turned[:, :, :-2], turned[:, :, -2].conj()).real, heads[:, :, -1]


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(1, 9), st.integers(1, 30))
def test_attention_scores_and_values_survive(tmp_path_factory, tp, groups, queries, half, hidden):
    model = Model(tp * groups * queries, tp * groups, 2 * half, hidden, layers=1)
    source = save_megatron_llm(tmp_path_factory.mktemp("case") / "in", tp, model=model)
    x, whole = model.noise("x", 5, hidden).double(), model.whole()
    before = [whole[f"encoder.{QKV}{kind}"].bfloat16() for kind in ("weight", "bias")]

    assert permute(source).status == 0

    ranks = [encoder(tree) for _, tree in sorted(load_trees(source.parent / "out").items())]
    from_files = [torch.cat([rank[QKV + kind] for rank in ranks]) for kind in ("weight", "bias")]
    in_memory = [ckptjobs.permute_qkv(one, hidden, model.heads, model.groups, model.head) for one in before]
    for after in (from_files, in_memory):
        torch.testing.assert_close(scores(model, *after, x, pairs=True), scores(model, *before, x, pairs=False))


@pytest.mark.parametrize("block", ["encoder", "transformer"])
@pytest.mark.parametrize("attention", ["self_attention", "attention"])
def test_the_importers_names_and_sparse_args_are_understood(tmp_path, block, attention):
    def imported(pairs):
        trees = rank_trees(Model(heads=4, groups=4, hidden=24), pairs=pairs, iteration="release")
        for tree in trees.values():
            del tree["args"].kv_channels, tree["args"].num_attention_heads_kv
            layers = tree["model"]["language_model"].pop("encoder").items()
            tree["model"]["language_model"][block] = {k.replace("self_attention", attention): t for k, t in layers}
        return trees

    source = save_trees(imported(False), tmp_path / "in", "release")
    (source / "tokenizer.model").write_bytes(b"pieces")
    (source / "release/mp_rank_00.md5").touch()

    assert_trees(permute(source), tmp_path / "out", imported(True))

    written = snapshot(tmp_path / "out", ["ckptjobs.json"])
    assert list(written) == [TRACKER, "release/mp_rank_00/model_optim_rng.pt", "tokenizer.model"]
    assert written["tokenizer.model"] == snapshot(source)["tokenizer.model"]


def test_objects_of_classes_that_are_not_installed_come_back(tmp_path, monkeypatch):
    module = types.ModuleType("trainer_enums")
    module.Position = enum.Enum("Position", ["absolute", "rotary"], module="trainer_enums")
    trees = rank_trees(Model())
    trees["mp_rank_00"]["args"].position = module.Position.rotary
    with monkeypatch.context() as installed:
        installed.setitem(sys.modules, "trainer_enums", module)
        source = save_trees(trees, tmp_path / "in")

    assert permute(source).status == 0

    monkeypatch.setitem(sys.modules, "trainer_enums", module)
    assert load_trees(tmp_path / "out")["mp_rank_00"]["args"].position is module.Position.rotary


def test_a_tensor_that_shares_its_bytes_with_qkv_stays_as_it_is(tmp_path):
    trees = rank_trees(Model())
    layers = encoder(trees["mp_rank_00"])
    shared = layers["layers.0.mlp.dense_h_to_4h.weight"] = layers[QKV + "weight"]
    assert permute(save_trees(trees, tmp_path / "in")).status == 0
    assert_same_bits(encoder(load_trees(tmp_path / "out")["mp_rank_00"])["layers.0.mlp.dense_h_to_4h.weight"], shared)


def test_a_second_pass_in_one_direction_is_refused_and_the_way_back_is_open(tmp_path):
    once = tmp_path / "once"
    ok("permute-qkv", input_dir=save_megatron_llm(tmp_path / "in"), output_dir=once)
    assert_refused(permute(once), "already permuted", "--revert")
    assert_refused(cli("permute-qkv", input_dir=once / "iter_0000020", output_dir=tmp_path / "out"), "already permuted")
    assert_trees(permute(once, revert=True), tmp_path / "out", rank_trees(Model(), tp=2))
    assert_refused(cli("permute-qkv", input_dir=tmp_path / "out", output_dir=tmp_path / "x", revert=True), "already")


@pytest.mark.parametrize("folder", ["once", "another folder"])
def test_a_run_that_was_trained_on_from_an_output_is_not_permuted_again_unless_allowed(tmp_path, folder):
    ok("permute-qkv", input_dir=save_megatron_llm(tmp_path / "in"), output_dir=tmp_path / "once")

    def later(pairs):
        trees = rank_trees(Model(seed=1), tp=2, pairs=pairs, iteration=40)
        for tree in trees.values():
            tree["args"].load = str(tmp_path / "once")
        return trees

    run = save_trees(later(False), tmp_path / folder, 40)

    assert_refused(permute(run), "already permuted", "--allow-second-permutation")
    assert_trees(permute(run, allow_second_permutation=True), tmp_path / "out", later(True))
    assert "earlier_permutation" in (tmp_path / "out/ckptjobs.json").read_text()


def test_of_the_files_beside_the_tracker_only_the_tokenizer_goes_out(tmp_path):
    source = save_megatron_llm(tmp_path / "in")
    for path in (source / ".env", source / "train.log", source / "tokenizer.model", tmp_path / "private"):
        path.write_text("text")
    (source / "vocab.json").symlink_to(tmp_path / "private")

    assert permute(source).status == 0

    assert {name for name in snapshot(tmp_path / "out") if "/" not in name} == {
        TRACKER,
        "ckptjobs.json",
        "tokenizer.model",
    }
    assert "train.log" in (tmp_path / "out/ckptjobs.json").read_text()


def test_ranks_in_each_others_folders_and_those_of_an_older_save_are_refused(tmp_path):
    trees = rank_trees(Model(), tp=2)
    for rank, tree in enumerate(trees.values()):
        tree["args"].rank = rank
    save = save_trees(trees, tmp_path / "in") / "iter_0000020"

    swap(save / "mp_rank_00", save / "mp_rank_01")
    assert_refused(permute(save.parent), "mp_rank_00 holds rank 1's")
    swap(save / "mp_rank_00", save / "mp_rank_01")
    shutil.copytree(save / "mp_rank_01", save / "mp_rank_02")
    assert_refused(permute(save.parent), "also holds mp_rank_02")
    shutil.rmtree(save / "mp_rank_02")
    assert permute(save.parent).status == 0


def test_a_chosen_iteration_gets_a_tracker_of_its_own(tmp_path):
    save_megatron_llm(tmp_path / "in", iteration=10, model=Model(seed=1))
    result = permute(save_megatron_llm(tmp_path / "in"), iteration=10)
    assert_trees(result, tmp_path / "out", rank_trees(Model(seed=1), tp=2, pairs=True, iteration=10))
    assert (tmp_path / "out" / TRACKER).read_text() == "10"


def test_dropping_the_optimizer_changes_nothing_else(tmp_path):
    result = permute(save_megatron_llm(tmp_path / "in", optimizer="adam"), drop_optimizer=True)
    assert_trees(result, tmp_path / "out", rank_trees(Model(), tp=2, pairs=True))
    assert "--no_load_optim" in result.out


@pytest.mark.parametrize("pp", [1, 2])
def test_the_distributed_optimizers_shards_are_refused_unless_dropped(tmp_path, pp):
    trees = rank_trees(Model(), pp=pp)
    source = save_trees(trees, tmp_path / "in", file="model_rng.pt")
    save_trees(
        {f"{name}_{n:03}": {"optimizer": torch.ones(9)} for name in trees for n in (0, 1)}, source, file="optim.pt"
    )

    assert_refused(permute(source), "--drop-optimizer")
    assert_trees(permute(source, drop_optimizer=True), tmp_path / "out", rank_trees(Model(), pp=pp, pairs=True))
    assert {path.name for path in (tmp_path / "out").rglob("*.pt")} == {"model_rng.pt"}


def with_args(**changes):
    return lambda tree: vars(tree["args"]).update(changes)


def without_qkv(tree):
    tree["model"]["language_model"]["encoder"] = {k: t for k, t in encoder(tree).items() if "query" not in k}


def state(tree):
    return tree["optimizer"]["optimizer"]["state"]


@pytest.mark.parametrize(
    ("edit", "mentions"),
    [
        (with_args(kv_channels=4), ["query_key_value.weight", "[48, 20]", "[32, 20]"]),
        (with_args(kv_channels=3), ["odd"]),
        (with_args(num_attention_heads_kv=1), ["cut across ranks"]),
        (with_args(num_attention_heads_kv=3), ["equal groups"]),
        (with_args(hidden_size="20"), ["hidden_size"]),
        (with_args(pipeline_model_parallel_size=2), ["mp_rank_00_000", "mp_rank_01_001"]),
        (lambda tree: tree.update(checkpoint_version=1.0), ["checkpoint_version"]),
        (lambda tree: tree.pop("checkpoint_version"), ["checkpoint_version"]),
        (lambda tree: tree.pop("args"), ["args"]),
        (lambda tree: tree.update(model={"decoder.weight": torch.ones(2)}), ["language_model"]),
        (without_qkv, ["no query_key_value"]),
        (lambda tree: encoder(tree).update({QKV + "lora_B": torch.ones(48, 2)}), ["lora_B"]),
        (lambda tree: state(tree)[0].update(exp_avg=torch.ones(3, 20)), ["state.0.exp_avg", "--drop-optimizer"]),
        (lambda tree: state(tree).update({99: {"exp_avg": torch.ones(48, 20)}}), ["state.99", "--drop-optimizer"]),
        (lambda tree: tree["optimizer"]["fp32_from_fp16_params"][0].reverse(), ["--drop-optimizer"]),
        (lambda tree: tree["optimizer"]["optimizer"]["param_groups"][0]["params"].pop(), ["--drop-optimizer"]),
        (lambda tree: tree.update(optimizer=[1]), ["--drop-optimizer"]),
    ],
)
def test_what_args_do_not_explain_is_refused(tmp_path, edit, mentions):
    trees = rank_trees(Model(), tp=2, optimizer="adam")
    for tree in trees.values():
        edit(tree)
    assert_refused(permute(save_trees(trees, tmp_path / "in")), *mentions)
    assert not (tmp_path / "out").exists()


def test_a_missing_rank_and_a_rank_of_another_save_are_named(tmp_path):
    source = save_megatron_llm(tmp_path / "in", tp=2, pp=2)
    shutil.rmtree(source / "iter_0000020/mp_rank_01_001")
    assert_refused(permute(source), "mp_rank_01_001")
    save_trees({"mp_rank_01_001": rank_trees(Model(), 2, 2, iteration=10)["mp_rank_01_001"]}, source)
    assert_refused(permute(source), "iteration", "10 in mp_rank_01_001")


def test_update_checkpoint_replaces_an_output_only_when_told_to(tmp_path):
    source, out = save_megatron_llm(tmp_path / "in"), save_megatron_llm(tmp_path / "out", tp=4, iteration=5)
    with pytest.raises(FileExistsError):
        ckptjobs.update_checkpoint(source, out)
    ckptjobs.update_checkpoint(source, out, overwrite_ok=True)
    assert_same_trees(load_trees(out), rank_trees(Model(), tp=2, pairs=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_a_tensor_in_memory_goes_both_ways_in_any_dtype(dtype):
    model = Model(hidden=48)
    halves, pairs = ((model.qkv("w", order, 48) * 9).to(dtype) for order in (False, True))
    assert_same_bits(ckptjobs.permute_qkv(halves, 48, 8, 4), pairs)
    assert_same_bits(ckptjobs.permute_qkv(pairs.chunk(2)[1], 48, 8, 4, revert=True), halves.chunk(2)[1])
    assert ckptjobs.permute_qkv(halves.to("meta"), 48, 8, 4).is_meta


@pytest.mark.parametrize("sizes", [(48, 8, 3), (48, 8, 0), (48, 8, 4, 3), (48, 8, 4, 10), (24, 4, 2)])
def test_sizes_that_do_not_describe_a_tensor_in_memory_raise(sizes):
    with pytest.raises(ValueError, match="permute_qkv"):
        ckptjobs.permute_qkv(torch.ones(96, 48), *sizes)


@pytest.mark.parametrize("tied", [False, True])
def test_the_tools_see_the_whole_model_at_any_degrees(tmp_path, tied):
    model = Model(tied=tied)
    trainer, checkpoint = runs.open_any(save_megatron_llm(tmp_path, tp=2, pp=2, virtual=2, model=model))

    assert (trainer.name, checkpoint.describe().pp) == ("Megatron-LLM", 2)
    assert_same_tensors(as_torch(checkpoint.state.weights), {k: t.bfloat16() for k, t in model.whole().items()})
    copied = [name for name in model.whole() if "layernorm" in name or (tied and "embedding" in name)]
    assert {replica.name for replica in checkpoint.state.replicas} == set(copied)
