"""Finding the model in a checkpoint and fitting it to its origin. `save_pretrained` gives the right answers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckptjobs
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.modeling.architecture import Architecture
from ckptjobs.hf.modeling.plain import NAMED_AS_LLAMA, PLAIN_CLASSES, PlainArchitecture
from ckptjobs.hf.origin import UNTIED_BY_DEFAULT, Origin
from ckptjobs.hf.weights import expert_stacks
from ckptjobs.tensors.dtypes import BFLOAT16, FLOAT16
from tests.helpers import assert_refused, assert_same_tensors, cli, hf_weights, ok, randomized, save_dcp
from tests.trainers.fsdp.trainers import saved_pair
from tests.trainers.megatron.bridge.models import BRIDGED

MOE = {"num_experts_per_tok": 2, "num_local_experts": 11, "num_experts": 11, "moe_intermediate_size": 14}
DEEPSEEK = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 14}
DEEPSEEK |= {"first_k_dense_replace": 1, "q_lora_rank": 12, "kv_lora_rank": 8, "num_key_value_heads": 4}
COMMON_STACKS = ("deepseek_v2", "deepseek_v3", "glm4_moe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")


def convert(root, state=None, **flags):
    if state is not None:
        save_dcp(state, root / "in")
    return cli("fsdp-to-hf", input_dir=root / "in", origin_hf_dir=root / "origin", output_dir=root / "out", **flags)


def converted(root, state=None, **flags):
    result = convert(root, state, **flags)
    assert result.status == 0, result.err
    return hf_weights(root / "out")


def origins_config(root):
    """With the rotary keys of transformers 4, which an output gains."""
    config = config_of(root / "origin")
    return config | {"rope_theta": config["rope_parameters"]["rope_theta"], "rope_scaling": None}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def tower(kind, **more):
    return {
        "model_type": kind,
        "hidden_size": 16,
        "intermediate_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        **more,
    }


ARCHITECTURES = {
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**tower("mixtral", num_key_value_heads=1, vocab_size=50, num_local_experts=11))
    ),
    "square experts": lambda: transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(
            **tower("qwen3_moe", num_key_value_heads=1, vocab_size=50, **MOE | {"moe_intermediate_size": 16})
        )
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=12, n_layer=2, n_head=2, vocab_size=50)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_model=12, d_ff=20, d_kv=4, num_layers=2, num_heads=2, vocab_size=50)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**tower("bert", vocab_size=50))),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**tower("vit", image_size=8, patch_size=4))
    ),
    "llava": lambda: transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(
            vision_config=tower("clip_vision_model", image_size=8, patch_size=4),
            text_config=tower("llama", vocab_size=50),
        )
    ),
}


@pytest.mark.parametrize("with_weights", [True, False])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_architecture_goes_to_its_names_on_disk_and_back(tmp_path, name, with_weights):
    model = ARCHITECTURES[name]()
    randomized(model, 1).save_pretrained(tmp_path / "origin")
    randomized(model, 2).save_pretrained(tmp_path / "trained")
    if not with_weights:
        (tmp_path / "origin" / "model.safetensors").unlink()

    assert_same_tensors(converted(tmp_path, {"app": {"net": model.state_dict()}}), hf_weights(tmp_path / "trained"))

    ok("hf-to-dcp", input_dir=tmp_path / "trained", output_dir=tmp_path / "dcp")
    state = {key: torch.zeros_like(tensor) for key, tensor in model.state_dict().items()}
    torch.distributed.checkpoint.load(state, checkpoint_id=tmp_path / "dcp")
    assert_same_tensors(state, model.state_dict())


@pytest.mark.parametrize("name", PLAIN_CLASSES)
def test_plain_classes_have_the_same_names_on_disk_and_in_memory(tmp_path, name):
    model, on_disk = saved_pair(tmp_path, getattr(transformers, name).config_class.model_type)
    assert_same_tensors(on_disk, model.state_dict())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", PLAIN_CLASSES)
def test_what_we_know_of_a_plain_class_is_what_transformers_says(tmp_path, name, tied):
    model_type = getattr(transformers, name).config_class.model_type
    model, _ = saved_pair(tmp_path, model_type, tie_word_embeddings=tied)
    folder = ModelFolder(tmp_path / "origin")
    ours, theirs = Origin(folder).architecture, Architecture(folder, trust_remote_code=False)
    names = [*model.state_dict(), *model.model.state_dict(), "stranger.weight"]
    modules = [module for module, _ in model.named_modules() if module]
    questions = dict.fromkeys(["disk_name", "disk_names", "may_lack", "may_ignore"], tuple(model.state_dict()))
    questions |= dict.fromkeys(["parameters_of", "is_transposed", "has_transposed_experts"], modules)
    questions |= {"memory_name": names, "kept_in_float32": [BFLOAT16, FLOAT16]}

    assert isinstance(ours, PlainArchitecture)
    for fact in ("in_memory", "on_disk", "tied", "parameters"):
        assert getattr(ours, fact) == getattr(theirs, fact), fact
    for method, arguments in questions.items():
        assert list(map(getattr(ours, method), arguments)) == list(map(getattr(theirs, method), arguments)), method


@pytest.mark.parametrize("model_type", UNTIED_BY_DEFAULT)
def test_what_we_take_for_untied_by_default_is_so(model_type):
    assert transformers.AutoConfig.for_model(model_type).tie_word_embeddings is False


def test_an_old_origin_keeps_its_names_and_loses_its_masks(tmp_path):
    model = randomized(ARCHITECTURES["gpt2"]())
    model.save_pretrained(tmp_path / "origin")
    want = model.transformer.state_dict()
    old = {name: tensor + 1 for name, tensor in want.items()} | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    save_file(old, tmp_path / "origin" / "model.safetensors")

    assert_same_tensors(converted(tmp_path, {"model": model.state_dict()}), want)


def test_experts_that_the_origin_stores_transposed_are_written_so(tmp_path):
    text = tower("qwen3_vl_moe_text", num_key_value_heads=1, vocab_size=50, **MOE)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"out_hidden_size": 16})
    model = randomized(transformers.Qwen3VLMoeForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "origin")
    want = {name: t.mT.contiguous() if ".experts." in name else t for name, t in model.state_dict().items()}
    save_file({name: t + 1 for name, t in want.items()}, tmp_path / "origin" / "model.safetensors")

    assert_same_tensors(converted(tmp_path, model.state_dict()), want)


def test_wrapper_names_go_at_any_depth_and_optimizer_state_stays(tmp_path):
    model, want = saved_pair(tmp_path)
    wrapped = {
        "_orig_mod.module." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.module."): tensor
        for name, tensor in model.state_dict().items()
    }
    moments = {"exp_avg": {name: torch.ones_like(tensor) for name, tensor in model.state_dict().items()}}
    assert_same_tensors(converted(tmp_path, wrapped | {"optimizer": moments, "step": torch.tensor(1)}), want)


def test_of_two_models_none_is_chosen_unasked_even_if_one_is_not_whole(tmp_path):
    model, want = saved_pair(tmp_path)
    partial = {name: tensor + 1 for name, tensor in list(model.state_dict().items())[1:]}
    assert_refused(convert(tmp_path, {"policy": partial, "reference": model.state_dict()}), "policy.", "--prefix")
    assert_same_tensors(converted(tmp_path, prefix="reference"), want)


def test_a_head_beside_the_model_is_not_lost_in_silence(tmp_path):
    model, want = saved_pair(tmp_path)
    state = {"pretrained_model": model.state_dict(), "v_head": {"weight": torch.ones(1, 24)}}
    assert_refused(convert(tmp_path, state), "v_head.weight")
    assert_same_tensors(converted(tmp_path, drop="v_head.*"), want)


@pytest.mark.parametrize("saved", [["model.embed_tokens.weight"], ["lm_head.weight"]])
@pytest.mark.parametrize("origin_has_both", [True, False])
def test_tied_weights_take_the_names_that_the_origin_has(tmp_path, saved, origin_has_both):
    model, want = saved_pair(tmp_path, tie_word_embeddings=True)
    if origin_has_both:
        want["lm_head.weight"] = want["model.embed_tokens.weight"]
        save_file({name: tensor + 1 for name, tensor in want.items()}, tmp_path / "origin" / "model.safetensors")
    state = {name: t for name, t in model.state_dict().items() if name in saved or t.shape[0] != 101}
    assert_same_tensors(converted(tmp_path, state), want)


def test_tied_weights_that_differ_in_one_bit_are_refused(tmp_path):
    model, _ = saved_pair(tmp_path, tie_word_embeddings=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["lm_head.weight"].view(torch.int16)[-1, -1] ^= 1
    assert_refused(convert(tmp_path, state), "lm_head.weight", "tie_word_embeddings")


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16", "origin"])
def test_a_cast_rounds_as_torch_does_and_spares_router_biases_and_what_the_origin_keeps_in_float32(tmp_path, dtype):
    model, want = saved_pair(tmp_path, "deepseek_v3", dtype=torch.float32, **DEEPSEEK)
    stale = {name: t if "kv_a_layernorm" in name else t.bfloat16() for name, t in want.items()}
    save_file(stale, tmp_path / "origin" / "model.safetensors")
    edit_config(tmp_path / "origin", dtype="bfloat16")

    result = convert(tmp_path, model.state_dict(), dtype=dtype)

    for name, tensor in want.items():
        if dtype and "e_score_correction_bias" not in name and "kv_a_layernorm" not in name:
            want[name] = tensor.to(stale[name].dtype if dtype == "origin" else getattr(torch, dtype))
    assert_same_tensors(hf_weights(tmp_path / "out"), want)
    stated = {None: "float32", "origin": "bfloat16"}.get(dtype, dtype)
    assert config_of(tmp_path / "out") == origins_config(tmp_path) | {"dtype": stated}
    assert ("--dtype" in result.err) == (dtype is None)


def test_a_cast_that_would_overflow_is_refused(tmp_path):
    model, _ = saved_pair(tmp_path)
    model.state_dict()["model.norm.weight"][3] = 1e5
    assert_refused(convert(tmp_path, model.state_dict(), dtype="float16"), "model.norm.weight", "float16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "origin", "trained"]


@pytest.fixture
def with_mtp(tmp_path):
    model, want = saved_pair(tmp_path)
    mtp = {
        "model.layers.3.eh_proj.weight": torch.randn(24, 48).bfloat16(),
        "model.layers.3.enorm.weight": torch.randn(24),
    }
    save_file(hf_weights(tmp_path / "origin") | mtp, tmp_path / "origin" / "model.safetensors")
    edit_config(tmp_path / "origin", num_nextn_predict_layers=1)
    save_dcp(model.state_dict(), tmp_path / "in")
    return want, mtp


def test_what_only_the_origin_has_is_refused_with_the_pattern_to_add(tmp_path, with_mtp):
    assert_refused(convert(tmp_path), "--fill-from-origin 'model.layers.3.*'", "--drop 'model.layers.3.*'")


def test_filling_takes_only_what_is_missing_and_is_in_the_receipt(tmp_path, with_mtp):
    want, mtp = with_mtp
    paths = {"input_dir": tmp_path / "in", "origin_hf_dir": tmp_path / "origin", "output_dir": tmp_path / "out"}
    receipt = ckptjobs.convert("fsdp-to-hf", **paths, fill_from_origin=["model.*"])
    assert_same_tensors(hf_weights(tmp_path / "out"), want | mtp)
    assert receipt["details"]["filled_from_origin"] == list(mtp)
    assert config_of(tmp_path / "out")["num_nextn_predict_layers"] == 1


def test_dropping_the_mtp_layer_corrects_the_config(tmp_path, with_mtp):
    want, mtp = with_mtp
    assert_same_tensors(converted(tmp_path, drop="model.layers.3.*"), want)
    assert config_of(tmp_path / "out") == origins_config(tmp_path) | {"num_nextn_predict_layers": 0}
    assert json.loads((tmp_path / "out" / "ckptjobs.json").read_text())["details"]["dropped"] == list(mtp)


def test_side_files_are_copied_but_no_weights_and_no_other_checkpoint(tmp_path):
    model, want = saved_pair(tmp_path)
    kept = ["tokenizer.model", "spk_dict.pt", "original/params.json", "1_Pooling/config.json", "templates/é.jinja"]
    left = ["original/consolidated.00.pth", "onnx/model.onnx", "model.gguf", "tf_model.h5.index.json", ".git/HEAD"]
    left += [".cache/x", "final/config.json", "final/model.safetensors", "ckptjobs.json"]
    for name in kept + left:
        (tmp_path / "origin" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "origin" / name).write_text('{"model_type": "llama"}')
    (tmp_path / "origin" / "loop").symlink_to(".")

    assert_same_tensors(converted(tmp_path, model.state_dict(), max_shard_size="10kB"), want)

    names = {str(p.relative_to(tmp_path / "out")) for p in (tmp_path / "out").rglob("*") if p.is_file()}
    ours = {"config.json", "generation_config.json", "ckptjobs.json", "model.safetensors.index.json"}
    assert {name for name in names if not name.startswith("model-000")} == {*kept, *ours}
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), want)


@pytest.mark.parametrize("content", ["version https://example.org/spec/v1\noid sha256:0\nsize 5\n", "cut short"])
def test_an_origin_whose_weights_did_not_arrive_counts_as_one_without(tmp_path, content):
    model, want = saved_pair(tmp_path)
    (tmp_path / "origin" / "model.safetensors").write_text(content)
    edit_config(tmp_path / "origin", quantization_config=None)
    assert_same_tensors(converted(tmp_path, model.state_dict()), want)
    assert config_of(tmp_path / "out") == origins_config(tmp_path)


@pytest.mark.slow
def test_a_hub_origin_gives_its_files_and_no_weights_are_fetched(tmp_path, monkeypatch):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name)).bfloat16()
    save_dcp(model.state_dict(), tmp_path / "in")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))

    ok("fsdp-to-hf", input_dir=tmp_path / "in", origin_hf_dir=name, output_dir=tmp_path / "out")

    want = {key: tensor for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    assert_same_tensors(hf_weights(tmp_path / "out"), want)
    assert (tmp_path / "out" / "vocab.json").exists()
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 20e6


@pytest.mark.parametrize("text", ["20\r\n", "\ufeff0000020", " 20 "])
def test_the_tracker_decides_however_it_was_typed(tmp_path, text):
    model, want = saved_pair(tmp_path)
    save_dcp(model.state_dict(), tmp_path / "in" / "iter_0000020" / "model")
    save_dcp(randomized(model, 3).state_dict(), tmp_path / "in" / "iter_0000030" / "model")
    (tmp_path / "in" / "latest_checkpointed_iteration.txt").write_text(text)
    (tmp_path / "in" / "stray.safetensors").touch()

    assert_same_tensors(converted(tmp_path), want)
    assert_same_tensors(converted(tmp_path, iteration=30, force=True), model.state_dict())
    assert_refused(convert(tmp_path, iteration=25, force=True), "25", "30, 20")


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    (tmp_path / "origin").mkdir()
    (tmp_path / "origin" / "own.py").write_text(
        "import pathlib, torch, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.PretrainedConfig):\n    model_type = 'own'\n"
        "class Own(transformers.PreTrainedModel):\n    config_class = Config\n"
        "    def __init__(self, config):\n        super().__init__(config)\n"
        "        self.gate = torch.nn.Linear(3, 2, bias=False)\n        self.post_init()\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Own"}
    (tmp_path / "origin" / "config.json").write_text(
        json.dumps({"model_type": "own", "architectures": ["Own"], "auto_map": classes})
    )
    want = {"gate.weight": torch.randn(2, 3)}

    assert_refused(convert(tmp_path, want), "--trust-remote-code")
    assert not (tmp_path / "ran").exists()
    assert_same_tensors(converted(tmp_path, trust_remote_code=True), want)


@pytest.mark.parametrize("width", [12, 14, 24])
@pytest.mark.parametrize("model_type", COMMON_STACKS)
def test_the_common_families_stacked_experts_need_no_transformers(tmp_path, monkeypatch, model_type, width):
    """At the widths 12 and 24 one of the stacks is square, so its shape cannot show a transpose."""
    sizes = DEEPSEEK if model_type.startswith(("deepseek", "glm4")) else MOE | {"head_dim": 6}
    model, want = saved_pair(tmp_path, model_type, **sizes | {"moe_intermediate_size": width})
    monkeypatch.setattr(Architecture, "__init__", lambda *_: pytest.fail("transformers was asked"))
    assert_same_tensors(converted(tmp_path, {"model": model.state_dict()}), want)


@pytest.mark.parametrize("model_type", sorted(expert_stacks.BY_MODEL_TYPE.keys() - COMMON_STACKS))
def test_other_families_stacked_experts_need_no_transformers(tmp_path, monkeypatch, model_type):
    model = BRIDGED[model_type].build()
    model.save_pretrained(tmp_path / "origin")
    randomized(model, seed=2).save_pretrained(tmp_path / "trained")
    monkeypatch.setattr(Architecture, "__init__", lambda *_: pytest.fail("transformers was asked"))
    assert_same_tensors(converted(tmp_path, {"model": model.state_dict()}), hf_weights(tmp_path / "trained"))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", NAMED_AS_LLAMA)
def test_a_common_class_needs_no_transformers_over_an_origin_without_weights(tmp_path, monkeypatch, name, tied):
    model_type = getattr(transformers, name).config_class.model_type
    sizes = DEEPSEEK if model_type.startswith(("deepseek", "glm4")) else MOE if "moe" in model_type else {}
    model, want = saved_pair(tmp_path, model_type, tie_word_embeddings=tied, **sizes)
    (tmp_path / "origin" / "model.safetensors").unlink()
    monkeypatch.setattr(Architecture, "__init__", lambda *_: pytest.fail("transformers was asked"))
    assert_same_tensors(converted(tmp_path, {"model": model.state_dict()}), want)
