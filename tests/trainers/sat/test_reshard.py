import json
import zipfile
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptjobs.trainers import runs
from tests.helpers import assert_refused, assert_same_tensors, cli, ok, snapshot, swap
from tests.trainers.megatron_llm.comparing import as_torch
from tests.trainers.sat.saving import EMBEDDING, LAYER, Model, load_ranks, rank_path, save_ranks, save_sat

MODELS = {
    "glm": {},
    "bare glm": {"bare": True, "dtype": torch.bfloat16},
    "default": {"glm": False},
    "gated multi-query": {"glm": False, "heads": 24, "key_heads": 12, "gated": True, "whole_vocabulary": True},
    "wide heads": {"glm": False, "hidden": 20},
}


def reshard(source, tp, **flags):
    return cli("sat-reshard", input_folder=source, output_folder=source.parent / "out", target_tp=tp, **flags)


def assert_ranks(result, folder, want):
    assert result.status == 0, result.err
    for got, rank in zip(load_ranks(folder), want, strict=True):
        assert_same_tensors(got, rank)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("saved_tp", "tp"), [(4, 1), (1, 4), (2, 12), (4, 6), (3, 2), (2, 2)])
def test_each_rank_holds_what_the_trainer_would_save_at_that_degree(tmp_path, kind, saved_tp, tp):
    model = Model(**MODELS[kind])
    source = save_sat(tmp_path / "a run's checkpoints", saved_tp, model=model)
    before = snapshot(source)

    assert_ranks(reshard(source, tp), tmp_path / "out", model.ranks(tp))

    assert json.loads((tmp_path / "out/model_config.json").read_text()) == model.config(tp)
    assert snapshot(source) == before


def attend(q, k, v):
    """Each is [heads, tokens, head]."""
    k, v = (one.repeat_interleave(len(q) // len(k), 0) for one in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def whole_logits(model, tokens):
    x = model.embedding[tokens]
    for block in model.blocks:
        heads = attend(*(x @ block[name].mT + block[f"{name} bias"][:, None] for name in "qkv"))
        x = x + torch.einsum("ntd,hnd->th", heads, block["out"]) + block["out bias"]
        a, b = (F.linear(x, block[name], block[f"{name} bias"]) for name in "ab")
        x = x + F.linear(a.tanh() * (b if model.glm or model.gated else 1), block["down"], block["down bias"])
    return x @ model.embedding.T


def parallel_logits(model, ranks, tokens):
    """Each rank computes from its own tensors, as SAT's forward pass reads them, and the results are summed."""

    def attention(rank, layer, x):
        name = f"{layer}attention.query_key_value"
        mixed = F.linear(x, rank[f"{name}.weight"], rank[f"{name}.bias"]).unflatten(1, (-1, model.head)).transpose(0, 1)
        counts = [count // len(ranks) for count in (model.heads, *[model.key_heads or model.heads] * 2)]
        qkv = [mixed[at::3] for at in range(3)] if model.glm else mixed.split(counts)
        return attend(*qkv).transpose(0, 1).flatten(1) @ rank[f"{layer}attention.dense.weight"].T

    def mlp(rank, layer, x):
        name = f"{layer}mlp.dense_h_to_4h"
        a, b = F.linear(x, rank[f"{name}.weight"], rank[f"{name}.bias"]), 1
        if model.glm:
            a, b = a.chunk(2, 1)
        elif model.gated:
            b = F.linear(x, rank[f"{name}_gate.weight"], rank[f"{name}_gate.bias"])
        return (a.tanh() * b) @ rank[f"{layer}mlp.dense_4h_to_h.weight"].T

    embedding = torch.cat([rank[EMBEDDING] for rank in ranks])
    x = embedding[tokens]
    for layer in (f"transformer.layers.{number}." for number in range(model.layers)):
        x = x + sum(attention(rank, layer, x) for rank in ranks) + ranks[-1][f"{layer}attention.dense.bias"]
        x = x + sum(mlp(rank, layer, x) for rank in ranks) + ranks[-1][f"{layer}mlp.dense_4h_to_h.bias"]
    return x @ embedding.T


@settings(max_examples=30)
@given(st.integers(2, 5), st.integers(1, 5), st.sampled_from(["glm", "default", "multi-query"]), st.data())
def test_the_resharded_model_computes_what_the_whole_one_does(tmp_path_factory, saved_tp, tp, kind, data):
    keys, inner, vocabulary = (saved_tp * tp * data.draw(st.integers(1, 3)) for _ in range(3))
    extra = {"heads": 2 * keys, "key_heads": keys, "gated": True} if kind == "multi-query" else {"heads": keys}
    head = data.draw(st.sampled_from([2, 4]))
    model = Model(kind == "glm", head=head, inner=inner, vocabulary=vocabulary, dtype=torch.float64, **extra)
    source = save_sat(tmp_path_factory.mktemp("case") / "in", saved_tp, model=model)
    tokens = torch.arange(5) % vocabulary

    assert reshard(source, tp).status == 0

    got = parallel_logits(model, load_ranks(source.parent / "out"), tokens)
    torch.testing.assert_close(got, whole_logits(model, tokens))


def test_a_view_into_a_flat_buffer_is_written_as_its_own_bytes(tmp_path):
    model, ranks = Model(), []
    for rank in model.ranks(2):
        flat = torch.cat([*(tensor.flatten() for tensor in rank.values()), torch.zeros(1_000_000).half()])
        views = flat[:-1_000_000].split([tensor.numel() for tensor in rank.values()])
        ranks.append({name: view.view_as(rank[name]) for name, view in zip(rank, views, strict=True)})

    assert_ranks(reshard(save_ranks(ranks, tmp_path / "in"), 4), tmp_path / "out", model.ranks(4))

    with zipfile.ZipFile(rank_path(tmp_path / "out", 3)) as archive:
        assert archive.testzip() is None
        stored = sum(entry.file_size for entry in archive.infolist() if "/data/" in entry.filename)
    assert stored == sum(tensor.nbytes for tensor in model.rank(3, 4).values())
    assert rank_path(tmp_path / "out", 3).stat().st_size < stored + 10_000


def test_the_format_from_before_zip_is_read(tmp_path):
    source = save_ranks(Model().ranks(2), tmp_path / "in", "release", _use_new_zipfile_serialization=False)
    assert_ranks(reshard(source, 3), tmp_path / "out", Model().ranks(3))
    assert (tmp_path / "out/latest").read_text() == "release"


def test_only_the_model_and_its_iteration_are_kept_and_one_line_says_so(tmp_path):
    beside = {"iteration": 100, "mp_world_size": 2, "rng_state": torch.get_rng_state()}
    result = reshard(save_ranks(Model().ranks(2), tmp_path / "in", beside=beside), 1)

    tree = torch.load(rank_path(tmp_path / "out", 0), weights_only=True)
    assert (list(tree), tree["iteration"]) == (["module", "iteration"], 100)
    assert len([line for line in result.err.splitlines() if "mp_world_size, rng_state" in line]) == 1


def test_an_older_iteration_is_chosen_by_flag_or_by_its_folder(tmp_path):
    save_sat(tmp_path / "in", 2, 50, Model(seed=1))
    source = save_sat(tmp_path / "in", 4, 100)

    assert_ranks(reshard(source, 3, iteration=50), tmp_path / "out", Model(seed=1).ranks(3))
    ok("sat-reshard", input_folder=source / "50", output_folder=tmp_path / "direct", target_tp=3)

    assert snapshot(tmp_path / "direct", ["ckptjobs.json"]) == snapshot(tmp_path / "out", ["ckptjobs.json"])


def test_forcing_replaces_a_checkpoint_of_more_ranks_and_leaves_none_of_them(tmp_path):
    source, _ = save_sat(tmp_path / "in", 2), save_sat(tmp_path / "out", 6, model=Model(seed=1))
    assert_refused(reshard(source, 4), "--force")
    assert_ranks(reshard(source, 4, force=True), tmp_path / "out", Model().ranks(4))


@pytest.mark.parametrize(
    ("sizes", "tp", "mentions"),
    [
        ({}, 8, ["12 heads", "vocabulary of 60", "1, 2, 3, 4, 6, 12."]),
        ({"inner": 40}, 6, ["inner size of 40", "1, 2, 4."]),
        ({"vocabulary": 50}, 4, ["vocabulary of 50", "1, 2."]),
        ({"glm": False, "key_heads": 2}, 4, ["2 multi-query heads", "1, 2."]),
    ],
)
def test_a_degree_that_does_not_fit_is_refused_with_those_that_do(tmp_path, sizes, tp, mentions):
    assert_refused(reshard(save_sat(tmp_path / "in", 2, model=Model(**sizes)), tp), f"--target-tp {tp}", *mentions)
    assert not (tmp_path / "out").exists()


def test_without_a_head_count_whole_ranks_merge_and_any_other_change_asks_for_it(tmp_path):
    model = Model(bare=True)
    source = save_sat(tmp_path / "in", 4, model=model, config=False)
    assert_refused(reshard(source, 3), "--num-heads")
    assert_refused(reshard(source, 3, num_heads=6), "6 heads", "4 ranks")
    assert_ranks(reshard(source, 2), tmp_path / "out", model.ranks(2))
    assert_ranks(reshard(source, 3, num_heads=12, force=True), tmp_path / "out", model.ranks(3))


def test_inv_freq_gives_the_head_count(tmp_path):
    model = Model(heads=6, head=8)
    source = save_sat(tmp_path / "in", 2, model=model, config=False)
    assert_refused(reshard(source, 4), "6 heads")
    assert_ranks(reshard(source, 3), tmp_path / "out", model.ranks(3))


@pytest.mark.parametrize("config", [True, False])
def test_a_whole_vocabulary_stays_whole_also_by_way_of_one_rank(tmp_path, config):
    model = Model(glm=False, whole_vocabulary=True, vocabulary=61)
    source = save_sat(tmp_path / "in", 2, model=model, config=config)
    ok("sat-reshard", input_folder=source, output_folder=tmp_path / "one", target_tp=1)
    assert_ranks(reshard(tmp_path / "one", 4, num_heads=12), tmp_path / "out", model.ranks(4))


def test_copies_that_drifted_are_refused_and_if_allowed_each_rank_takes_its_first_feeders(tmp_path):
    name, ranks, want = f"{LAYER}input_layernorm.weight", Model().ranks(4), Model().ranks(3)
    for number, rank in enumerate(ranks):
        rank[name][5] = number / 4
    for number, rank in enumerate(want):
        rank[name][5] = number / 4

    source = save_ranks(ranks, tmp_path / "in")

    assert_refused(reshard(source, 3), f"{name} (by 0.75)", "--allow-rank-drift")
    assert_ranks(reshard(source, 3, allow_rank_drift=True), tmp_path / "out", want)
    assert json.loads((tmp_path / "out/ckptjobs.json").read_text())["details"]["drifted_copies"] == [
        f"{name} (by 0.75)"
    ]


def test_ranks_under_each_others_names_are_refused_until_they_have_their_own_again(tmp_path):
    source = save_sat(tmp_path / "in", 4)
    swap(rank_path(source, 1), rank_path(source, 2))
    assert_refused(reshard(source, 2), f"was saved as {rank_path(source, 2).name}")
    swap(rank_path(source, 1), rank_path(source, 2))
    assert_ranks(reshard(source, 2), tmp_path / "out", Model().ranks(2))


@pytest.mark.parametrize("glm", [True, False])
@pytest.mark.parametrize("gone", [[1], [0], [3], [2, 3], [1, 2, 3]])
def test_missing_ranks_are_named(tmp_path, gone, glm):
    source = save_sat(tmp_path / "in", 4, model=Model(glm, bare=True), config=False)
    for rank in gone:
        rank_path(source, rank).unlink()
    assert_refused(reshard(source, 1), *(rank_path(source, rank).name for rank in gone))


def test_four_ranks_written_over_six_are_refused_with_both_shapes(tmp_path):
    save_sat(tmp_path / "in", 6)
    assert_refused(reshard(save_sat(tmp_path / "in", 4), 2), "[15, 48] in mp_rank_00", "[10, 48] in mp_rank_04")


def edited(name, value):
    return lambda tree: tree["module"].update({name: value})


@pytest.mark.parametrize(
    ("edit", "ranks", "mentions"),
    [
        (lambda tree: tree.update(iteration=90), [1], ["iteration", "100", "90"]),
        (lambda tree: tree["module"].pop(f"{LAYER}attention.dense.bias"), [1], ["attention.dense.bias", "absent"]),
        (edited(EMBEDDING, torch.ones(30, 48)), [0], ["float16", "float32"]),
        (edited("mixins.reward.weight", torch.ones(3)), [0, 1], ["mixins.reward.weight"]),
        (edited("transformer.position_embeddings.weight", torch.ones(3, 48)), [0, 1], ["position_embeddings"]),
        (edited(f"{LAYER}mlp.dense_h_to_4h.bias", torch.ones(71)), [0, 1], ["dense_h_to_4h.bias", "[72]"]),
        (edited(f"{LAYER}attention.dense.weight", torch.ones(5)), [0, 1], ["attention.dense.weight"]),
        (edited(f"{LAYER}attention.rotary_emb.inv_freq", torch.ones(())), [0, 1], ["inv_freq"]),
        (edited(EMBEDDING, "text"), [1], ["mp_rank_01", EMBEDDING]),
        (lambda tree: tree["module"].pop(f"{LAYER}mlp.dense_4h_to_h.weight"), [0, 1], ["missing", "dense_4h_to_h"]),
        (lambda tree: tree.pop("module"), [0], ["mp_rank_00", "module"]),
    ],
)
def test_ranks_that_make_no_known_model_are_refused(tmp_path, edit, ranks, mentions):
    source = save_ranks(Model().ranks(2), tmp_path / "in", beside={"iteration": 100})
    for rank in ranks:
        tree = torch.load(rank_path(source, rank))
        edit(tree)
        torch.save(tree, rank_path(source, rank))
    assert_refused(reshard(source, 1), *mentions)


@pytest.mark.parametrize("change", [{"model_class": "BaseModel"}, {"num_attention_heads": "12"}])
def test_a_config_that_is_not_this_models_is_refused(tmp_path, change):
    source = save_ranks(Model().ranks(2), tmp_path / "in", config=Model().config(2) | change)
    assert_refused(reshard(source, 4), *change)


@pytest.mark.parametrize("kind", MODELS)
def test_the_tools_see_the_model_as_one_rank_holds_it(tmp_path, kind):
    model = Model(**MODELS[kind])
    trainer, checkpoint = runs.open_any(save_sat(tmp_path, 3, model=model))
    whole = model.rank(0, 1)

    assert (trainer.name, checkpoint.describe().tp) == ("SAT", 3)
    assert_same_tensors(as_torch(checkpoint.state.weights), whole)
    same = [name for name, tensor in model.rank(1, 3).items() if tensor.shape == whole[name].shape]
    assert Counter(replica.name for replica in checkpoint.state.replicas) == dict.fromkeys(same, 2)
