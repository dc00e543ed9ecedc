"""A tiny Hugging Face model of each family that Megatron-Bridge judges."""

import copy
import json
import re
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.helpers import hf_weights, randomized

INSTALLED = Path(sys.prefix, "bridge")
TP, PP, EP = "tp", "pp", "ep"


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **more}}


_ENDS = {"hidden_size": 32, "vocab_size": 256, "num_hidden_layers": 4, "tie_word_embeddings": False}
_ENDS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 12}
_TEXT = _ENDS | _HEADS | _rope() | {"intermediate_size": 44, "rms_norm_eps": 1e-3}
_TIED = {"tie_word_embeddings": True}
_MOE = {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
_ROUTED = _MOE | {"n_routed_experts": 6, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1}
_ROUTED |= {"topk_group": 1, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0}
_LATENT = {key: value for key, value in _TEXT.items() if key != "head_dim"} | _ROUTED | {"num_key_value_heads": 8}
_LATENT |= {"q_lora_rank": 28, "kv_lora_rank": 22, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 14}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
_BASES = {"sliding_attention": {"rope_type": "default", "rope_theta": 300.0}}
_BASES["full_attention"] = {"rope_type": "default", "rope_theta": 700.0}
_GEMMA3 = _TEXT | _TIED | {"rope_parameters": _BASES, "query_pre_attn_scalar": 9, "sliding_window": 5}
_GEMMA3 |= {"num_hidden_layers": 6}
_GEMMA4 = _TEXT | _TIED | _WINDOWS | {"global_head_dim": 24, "num_global_key_value_heads": 2}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
_GEMMA4["rope_parameters"] = _BASES | {
    "full_attention": {"rope_type": "proportional", "rope_theta": 700.0, "partial_rotary_factor": 0.5}
}
_GEMMA4_SMALL = _GEMMA4 | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 256}
_GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_MOE = _GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
_GEMMA4_MOE |= {"attention_k_eq_v": True}
_MAMBA = {key: value for key, value in _ENDS.items() if key != "num_hidden_layers"} | _HEADS | _MOE
_MAMBA |= {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"], "intermediate_size": 44}
_MAMBA |= {"mamba_num_heads": 8, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 7, "chunk_size": 16}
_MAMBA |= {"n_routed_experts": 6, "moe_shared_expert_intermediate_size": 28, "layer_norm_epsilon": 1e-3}
_DELTA_NET = _TEXT | _rope(partial_rotary_factor=0.5) | {"layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA_NET |= {"linear_key_head_dim": 5, "linear_value_head_dim": 7, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 6}
_QWEN_MOE = _MOE | {"num_experts": 6, "shared_expert_intermediate_size": 28}
_INDEXED = _LATENT | {"index_n_heads": 3, "index_head_dim": 16, "index_topk": 32, "indexer_rope_interleave": True}

_TOWER = {"hidden_size": 16, "intermediate_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 36, "num_heads": 4, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 9, "deepstack_visual_indexes": [0, 1]}
_QWEN3_5_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": []}
_EARS = {"num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 18, "d_model": 16}
_EARS |= {"max_source_positions": 10, "output_dim": 32, "downsample_hidden_size": 4}
_MROPE = _rope(mrope_section=[2, 2, 2])
_HALF_MROPE = _rope(mrope_section=[1, 1, 1], partial_rotary_factor=0.5)

_QWEN4 = _DELTA_NET | _QWEN_MOE | {"hc_count": 3, "hc_lowrank": 13, "indexer_n_heads": 3, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 14, "indexer_budget": 16, "indexer_compress_ratio": 2, "ple_layer_ids": [3]}
_QWEN4 |= {"ple_embed_dim": 20, "heads_per_ngram": 2, "ngram_vocab_size_base": 11, "split_ngram_parts": 3}
_QWEN4 |= {"make_ngram_vocab_size_divisible_by": 4}
_MUSE = _TEXT | _WINDOWS | {"layer_rope_theta": [500.0, 0] * 2, "post_norm_eps": 1e-4, "qk_scale_factor": 1.7}
_MUSE |= {"output_multiplier": 0.6, "final_logit_softcapping": 3.0}
_SPARK = _MUSE | _MOE | {"num_local_experts": 6, "moe_hidden_size": 18, "residual_gate_temperature": 0.7}
_MUSE_TOWER = _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}
_MUSE_ADAPTER = {"out_hidden_size": 64, "projector_hidden_size": 22}
_MUSE_EARS = {"patch_sizes": [2], "hidden_sizes": [6], "depths": [1], "num_hidden_layers": 1, "out_hidden_size": 32}
_BEAM = _TEXT | _WINDOWS | _MOE | {"num_experts": 6, "n_group": 2, "topk_group": 1, "final_logit_softcapping": 3.0}
_BEAM |= {"mlp_layer_types": ["dense"] + ["sparse"] * 3, "rope_parameters": _BASES | {"full_attention": None}}
_MINIMAX = _TEXT | _rope(partial_rotary_factor=0.5) | {"rotary_dim": 6, "num_local_experts": 6}
_MINIMAX |= {"num_experts_per_tok": 2, "dense_intermediate_size": 52, "shared_intermediate_size": 28}
_MINIMAX |= {"mlp_layer_types": ["dense"] + ["sparse"] * 3, "index_n_heads": 4, "index_head_dim": 14}
_MINIMAX |= {"layer_types": ["full_attention", "indexed_attention"] * 2}
_GLM5 = {key: value for key, value in _INDEXED.items() if key != "rope_parameters"} | {"qk_rope_head_dim": 0}
_GLM5 |= {"layer_types": ["linear_attention", "indexed_attention"] * 2, "hc_mult": 3, "index_kpool": 4}
_GLM5 |= {"mlp_layer_types": ["dense"] + ["sparse"] * 3, "scoring_func": "sigmoid"}
_GLM5["linear_attn_config"] = {"head_dim": 6, "num_heads": 4, "short_conv_kernel_size": 3, "gate_lower_bound": -5.0}
_INKLING = _ENDS | _HEADS | _MOE | {f"swa_{name}": size for name, size in _HEADS.items()} | {"rms_norm_eps": 1e-3}
_INKLING |= {"unpadded_vocab_size": 250, "d_rel": 3, "rel_extent": 7, "sliding_window_size": 5, "n_routed_experts": 6}
_INKLING |= {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "n_layers_per_attn_res_block": 2}
_INKLING |= {"local_layer_ids": [0, 2], "n_shared_experts": 0, "use_gate_bias": True, "attn_res_normalize_values": True}
_INKLING |= dict.fromkeys(("pre_norm_pre_affine", "final_norm_pre_affine", "q_bias", "o_bias"), False)
_INKLING |= {"use_value_norm_no_gamma": True}
_INKLING_TOWER = _TOWER | {"posemb_grid_size": 2, "projection_hidden_dim": 22, "text_hidden_size": 32}
_INKLING_TOWER |= {"temporal_patch_size": 1, "native_patch_size": 2, "adapter_merge_size": 2, "mlp_ratio": 2.25}


def _with(text, tower, **outer):
    return {"text_config": text, "vision_config": tower, "tie_word_embeddings": text["tie_word_embeddings"], **outer}


@dataclass(frozen=True)
class Bridged:
    kind: str
    architecture: str
    folder: str
    """Under `megatron/bridge/models/`."""
    config: dict
    degrees: tuple = (TP, PP)
    settings: dict = field(default_factory=dict)
    """Of Bridge's model."""
    published: dict = field(default_factory=dict)
    """Keys of the published config, which Bridge reads and transformers no longer writes."""
    renamed: dict = field(default_factory=dict)
    """Patterns in the names that transformers saves -> what the published weights have."""
    more: dict = field(default_factory=dict)
    """What the published weights hold besides: a prefix -> the prefix whose shapes it has, or a name -> its shape."""
    layout: tuple = ()
    """The family's values that must be true for us to write Bridge's layout, where that is not our default."""
    overrules: bool = False
    """Bridge fixes a setting, such as the epsilon, whatever the config says."""
    release: str = "0.8.0"

    def build(self):
        config = transformers.AutoConfig.for_model(self.kind, **copy.deepcopy(self.config))
        model = randomized(self._class()(config)).to(torch.bfloat16)
        state = model.state_dict()
        for name, tensor in state.items():
            if self.kind == "diffusion_gemma" and name.endswith("layer_scalar"):  # equal, though not tied
                tensor.copy_(state[name.replace("encoder.language_model", "decoder")])
        return model

    def _class(self):
        if self.architecture == "MuseSparkForCausalLM":
            return _muse_spark_text()
        return getattr(transformers, self.architecture)

    def save(self, home):
        """Write the model twice: as transformers saves it, and to `hf` as it is published."""
        self.build().save_pretrained(home / "as transformers saves it")
        folder = shutil.copytree(home / "as transformers saves it", home / "hf")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | self.published))
        weights = {self._published_name(name): tensor.clone() for name, tensor in hf_weights(folder).items()}
        weights |= {self._published_name(name): tensor for name, tensor in self._more_tensors(weights).items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    def _published_name(self, name):
        for pattern, replacement in self.renamed.items():
            name = re.sub(pattern, replacement, name)
        return name

    def _more_tensors(self, weights):
        shapes = {}
        for new, like in self.more.items():
            if isinstance(like, tuple):
                shapes[new] = like
            else:
                shapes |= {
                    new + name.removeprefix(like): t.shape for name, t in weights.items() if name.startswith(like)
                }
        generator = torch.Generator().manual_seed(3)
        return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def _muse_spark_text():
    """transformers has the text model, and Bridge gives it a head."""

    class MuseSparkForCausalLM(transformers.MuseSparkPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model = transformers.MuseSparkTextModel(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

    return MuseSparkForCausalLM


def _mtp(enorm, hnorm, final_norm, projection):
    return {f"{name}.weight": (32,) for name in (enorm, hnorm, final_norm)} | {f"{projection}.weight": (32, 64)}


_SPARSE = (TP, PP, EP)
_WHOLE_EXPERTS = {"degrees": (EP, TP), "settings": {"expert_tensor_parallel_size": 1}}
_MINISTRAL_YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_ONE_MTP = {"num_nextn_predict_layers": 1}
_QWEN_MTP = _mtp("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc")
_NEMOTRON_MTP = _mtp("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm", "mtp.layers.0.eh_proj")
_NEMOTRON_MTP |= {"mtp.layers.0.": "backbone.layers.2.", "mtp.layers.1.": "backbone.layers.3."}
_V4_MTP = {f"mtp.0.{name}.weight": (32,) for name in ("enorm", "hnorm", "norm")} | {"mtp.0.hc_head_": "hc_head_"}
_V4_MTP |= {"mtp.0.e_proj.weight": (32, 32), "mtp.0.h_proj.weight": (32, 32), "mtp.0.": "layers.2."}
_V4_NAMES = {r"^model\.": "", "^embed_tokens": "embed", r"^hc_head\.hc": "hc_head", r"attn\.norm": "attn.kv_norm"}

_NEXT_LAYER = {"model.layers.4.": "model.layers.3."}
_DEEPSEEK_MTP = _NEXT_LAYER | _mtp(*(f"model.layers.4.{x}" for x in ("enorm", "hnorm", "shared_head.norm", "eh_proj")))
_HY_MTP = _NEXT_LAYER | _mtp(*(f"model.layers.4.{x}" for x in ("enorm", "hnorm", "final_layernorm", "eh_proj")))
_MIMO_MTP = _mtp(*(f"model.mtp.layers.0.{x}" for x in ("enorm", "hnorm", "final_layernorm", "eh_proj")))
_MIMO_MTP |= {"model.mtp.layers.0.": "model.layers.0."}
_LLAMA3 = _rope(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
_LLAMA3["rope_parameters"]["original_max_position_embeddings"] = 8192
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_GPT_OSS_YARN = _YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}  # fixed in Bridge
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}

BRIDGED = {
    "llama": Bridged("llama", "LlamaForCausalLM", "llama", _TEXT | _LLAMA3 | {"max_position_embeddings": 65536}, (TP,)),
    "mistral": Bridged("mistral", "MistralForCausalLM", "mistral", _TEXT | {"sliding_window": 5}, (TP,)),
    "qwen2": Bridged("qwen2", "Qwen2ForCausalLM", "qwen", _TEXT | _TIED, (PP,)),
    "qwen3": Bridged("qwen3", "Qwen3ForCausalLM", "qwen", _TEXT, (TP,)),
    "qwen3_moe": Bridged(
        "qwen3_moe", "Qwen3MoeForCausalLM", "qwen", _TEXT | _MOE | {"num_experts": 6, "norm_topk_prob": True}, (EP,)
    ),
    "gpt_oss": Bridged(
        "gpt_oss",
        "GptOssForCausalLM",
        "gpt_oss",
        _TEXT | _WINDOWS | _LOCAL_EXPERTS | _rope(**_GPT_OSS_YARN),
        (EP,),
    ),
    "glm4_moe": Bridged(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        "glm",
        _TEXT | _ROUTED | _ONE_MTP | _rope(partial_rotary_factor=0.5) | {"use_qk_norm": True, "attention_bias": True},
        (TP,),
        more=_DEEPSEEK_MTP,
    ),
    "glm4_moe_lite": Bridged("glm4_moe_lite", "Glm4MoeLiteForCausalLM", "glm", _LATENT, (EP,)),
    "deepseek_v3": Bridged(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        "deepseek",
        _LATENT | _ONE_MTP | _rope(**_YARN, mscale=1.0, mscale_all_dim=1.0),
        (TP,),
        more=_DEEPSEEK_MTP,
    ),
    "minimax_m2": Bridged(
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        "minimax_m2",
        _TEXT | _LOCAL_EXPERTS | _rope(partial_rotary_factor=0.5) | {"rotary_dim": 6},
        (TP,),
        layout=("own_norms",),
    ),
    "gemma": Bridged("gemma", "GemmaForCausalLM", "gemma", _TEXT | _TIED, release="0.6.2"),
    "gemma2": Bridged(
        "gemma2", "Gemma2ForCausalLM", "gemma", _TEXT | _TIED | _WINDOWS | {"query_pre_attn_scalar": 9}, release="0.6.2"
    ),
    "nemotron": Bridged(
        "nemotron",
        "NemotronForCausalLM",
        "nemotron",
        _TEXT | _rope(partial_rotary_factor=0.5) | {"norm_eps": 1e-3},
        settings={"rotary_percent": 0.5},
        release="0.6.2",
    ),
    "deepseek_v2": Bridged("deepseek_v2", "DeepseekV2ForCausalLM", "deepseek", _LATENT, _SPARSE, release="0.6.2"),
    "gemma3_text": Bridged("gemma3_text", "Gemma3ForCausalLM", "gemma", _GEMMA3),
    "gemma3": Bridged(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        "gemma_vl",
        _with(_GEMMA3, _TOWER | {"vision_use_head": False}, mm_tokens_per_image=4),
    ),
    "gemma4_text": Bridged(
        "gemma4_text", "Gemma4ForCausalLM", "gemma.gemma4_bridge", _GEMMA4 | {"attention_k_eq_v": True}, (TP,)
    ),
    "gemma4_text, small": Bridged(
        "gemma4_text",
        "Gemma4ForCausalLM",
        "gemma.gemma4_bridge",
        _GEMMA4_SMALL,
        (TP,),
        more={"model.layers.2.self_attn.k_norm.weight": (12,), "model.layers.3.self_attn.k_norm.weight": (24,)},
    ),
    "gemma4_text, sparse": Bridged("gemma4_text", "Gemma4ForCausalLM", "gemma.gemma4_bridge", _GEMMA4_MOE, _SPARSE),
    "gemma4": Bridged(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        "gemma_vl",
        _with(_GEMMA4_MOE, _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 9}),
    ),
    "nemotron_h": Bridged("nemotron_h", "NemotronHForCausalLM", "nemotronh", _MAMBA, _SPARSE),
    "nemotron_h, latent with MTP": Bridged(
        "nemotron_h",
        "NemotronHForCausalLM",
        "nemotronh",
        _MAMBA | _ONE_MTP | {"moe_latent_size": 18},
        more=_NEMOTRON_MTP,
    ),
    "falcon_h1": Bridged(
        "falcon_h1",
        "FalconH1ForCausalLM",
        "falcon_h1",
        _TEXT
        | {"mamba_d_ssm": 48, "mamba_n_heads": 6, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 7}
        | {
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "mamba_chunk_size": 16,
            "key_multiplier": 0.5,
            "mlp_multipliers": [0.7, 1.3],
        },
    ),
    "olmoe": Bridged(
        "olmoe",
        "OlmoeForCausalLM",
        "olmoe",
        _TEXT | _MOE | {"num_experts": 6, "head_dim": 4, "num_key_value_heads": 8},
        _SPARSE,
    ),
    "ernie4_5_moe": Bridged(
        "ernie4_5_moe",
        "Ernie4_5_MoeForCausalLM",
        "ernie",
        _TEXT | {"moe_intermediate_size": 20, "moe_k": 2, "moe_num_experts": 6},
        _SPARSE,
        overrules=True,
    ),
    "hy_v3": Bridged(
        "hy_v3", "HYV3ForCausalLM", "hy_v3", _TEXT | _MOE | _ONE_MTP | {"num_experts": 6}, _SPARSE, more=_HY_MTP
    ),
    "exaone4": Bridged("exaone4", "Exaone4ForCausalLM", "exaone.exaone4", _TEXT | _WINDOWS),
    "exaone_moe": Bridged(
        "exaone_moe",
        "ExaoneMoeForCausalLM",
        "exaone.exaone_moe",
        _TEXT | _WINDOWS | _MOE | _ONE_MTP | {"num_experts": 6},
        _SPARSE,
        more=_QWEN_MTP | {"mtp.layers.0.": "model.layers.0."},
    ),
    "exaone4_5": Bridged(
        "exaone4_5",
        "Exaone4_5_ForConditionalGeneration",
        "exaone.exaone45",
        _with(
            _TEXT | _WINDOWS | {"model_type": "exaone4"},
            _QWEN_TOWER | {"num_key_value_heads": 2, "fullatt_block_indexes": [1]},
        ),
    ),
    "sarvam_mla": Bridged(
        "sarvam_mla",
        "DeepseekV3ForCausalLM",
        "sarvam",
        _LATENT | {"q_lora_rank": None},
        _SPARSE,
        published={"architectures": ["SarvamMLAForCausalLM"], "rope_theta": 500.0},
        overrules=True,
    ),
    "sarvam_moe": Bridged(
        "sarvam_moe",
        "Glm4MoeForCausalLM",
        "sarvam",
        _TEXT | _ROUTED,
        _SPARSE,
        published={"architectures": ["SarvamMoEForCausalLM"], "rope_theta": 500.0},
        overrules=True,
    ),
    "qwen2_5_vl": Bridged(
        "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", "qwen_vl", _with(_TEXT | {"head_dim": 4}, _QWEN_TOWER)
    ),
    "qwen3_vl": Bridged(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        "qwen_vl",
        _with(_TEXT | _MROPE, _QWEN3_TOWER),
        layout=("own_tower",),
    ),
    "qwen3_vl_moe": Bridged(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        "qwen_vl",
        _with(_TEXT | _MROPE | _MOE | {"num_experts": 6}, _QWEN3_TOWER),
        _SPARSE,
    ),
    "qwen3_next": Bridged(
        "qwen3_next", "Qwen3NextForCausalLM", "qwen", _DELTA_NET | _QWEN_MOE, layout=("own_delta_net",)
    ),
    "qwen3_5_text": Bridged(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        "qwen",
        _DELTA_NET | {"mtp_num_hidden_layers": 1},
        more=_QWEN_MTP | {"mtp.layers.0.": "model.layers.1."},
        layout=("own_delta_net", "paired"),
    ),
    "qwen3_5_moe_text": Bridged(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        "qwen",
        _DELTA_NET | _QWEN_MOE,
        (EP,),
        layout=("own_delta_net", "paired"),
    ),
    "qwen3_5": Bridged(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        "qwen_vl",
        _with(_DELTA_NET | _HALF_MROPE, _QWEN3_5_TOWER),
        layout=("own_delta_net", "paired", "own_tower"),
    ),
    "qwen3_5_moe": Bridged(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        "qwen_vl",
        _with(_DELTA_NET | _QWEN_MOE | _HALF_MROPE, _QWEN3_5_TOWER),
        (TP,),
        layout=("own_delta_net", "paired", "own_tower"),
    ),
    "glm_moe_dsa": Bridged(
        "glm_moe_dsa",
        "GlmMoeDsaForCausalLM",
        "glm_moe_dsa",
        _INDEXED | {"index_topk_freq": 2, "index_skip_topk_offset": 1},
        layout=("own_indexer", "paired"),
    ),
    "deepseek_v32": Bridged(
        "deepseek_v32",
        "DeepseekV32ForCausalLM",
        "glm_moe_dsa",
        _INDEXED | {"indexer_rope_interleave": False},
        (TP,),
        published={"architectures": ["GlmMoeDsaForCausalLM"]},
        layout=("own_indexer", "paired"),
    ),
    "mistral3": Bridged(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        "ministral3",
        _with(
            _TEXT
            | {"model_type": "ministral3"}
            | {"rms_norm_eps": 1e-5}
            | _rope(**_MINISTRAL_YARN, original_max_position_embeddings=16384, llama_4_scaling_beta=0.1),
            _TOWER | {"head_dim": 8},
        ),
    ),
    "glm4v_moe": Bridged(
        "glm4v_moe",
        "Glm4vMoeForConditionalGeneration",
        "glm_vl",
        _with(_TEXT | _ROUTED | _HALF_MROPE | {"use_qk_norm": False}, _QWEN_TOWER | {"image_size": 8}),
        _SPARSE,
    ),
    "kimi_k25": Bridged(
        "kimi_k25",
        "Kimi_K25ForConditionalGeneration",
        "kimi_vl",
        _with(_LATENT, _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}, projection_hidden_size=16),
        published={"architectures": ["KimiK25ForConditionalGeneration"]},
        settings={"trust_remote_code": True},
        renamed={r"model\.blocks": "model.layers", r"^model\.mm_": "mm_", r"encoder\.patch_embed": "patch_embed"},
    ),
    "qwen2_audio": Bridged(
        "qwen2_audio", "Qwen2AudioForConditionalGeneration", "qwen_audio", {"text_config": _TEXT, "audio_config": _EARS}
    ),
    "qwen2_5_omni": Bridged(
        "qwen2_5_omni",
        "Qwen2_5OmniForConditionalGeneration",
        "qwen_omni",
        {
            "thinker_config": _with(_TEXT | {"head_dim": 4}, _QWEN_TOWER, audio_config=_EARS),
            "enable_audio_output": False,
        },
        overrules=True,
    ),
    "qwen3_omni_moe": Bridged(
        "qwen3_omni_moe",
        "Qwen3OmniMoeForConditionalGeneration",
        "qwen_omni",
        {
            "thinker_config": _with(_TEXT | _MROPE | _MOE | {"num_experts": 6}, _QWEN3_TOWER, audio_config=_EARS),
            "enable_audio_output": False,
        },
        overrules=True,
    ),
    "qwen3_asr": Bridged(
        "qwen3_asr",
        "Qwen3ASRForConditionalGeneration",
        "qwen3_asr",
        {"text_config": _TEXT, "audio_config": _EARS, "tie_word_embeddings": False},
        published={"thinker_config": {"text_config": _TEXT | {"rope_theta": 500.0}, "audio_config": _EARS}},
        renamed={
            "^model.language_model": "thinker.model",
            "^lm_head": "thinker.lm_head",
            "^model.audio": "thinker.audio",
            "^model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
        },
    ),
    "mimo_v2_flash": Bridged(
        "mimo_v2_flash",
        "MiMoV2FlashForCausalLM",
        "mimo_v2_flash",
        _TEXT
        | _WINDOWS
        | _MOE
        | {"n_routed_experts": 6, "v_head_dim": 10, "num_key_value_heads": 2}
        | {"rope_parameters": {kind: rope | {"partial_rotary_factor": 0.5} for kind, rope in _BASES.items()}},
        _SPARSE,
        published={
            "swa_rope_theta": 300.0,
            "rope_theta": 700.0,
            "hybrid_layer_pattern": [1, 0, 1, 0],
            "sliding_window_size": 5,
            "layernorm_epsilon": 1e-3,
            "swa_num_key_value_heads": 4,
            "moe_layer_freq": [0, 1, 1, 1],
            "partial_rotary_factor": 0.5,
            "scoring_func": "sigmoid",
        },
        renamed={r"(mtp.*)post_attention_layernorm": r"\1pre_mlp_layernorm"},
        more=_MIMO_MTP,
    ),
    "deepseek_v4": Bridged(
        "deepseek_v4",
        "DeepseekV4ForCausalLM",
        "deepseek",
        _ENDS
        | _MOE
        | {"num_attention_heads": 8, "head_dim": 16, "q_lora_rank": 28, "n_routed_experts": 6, "o_groups": 2}
        | {"o_lora_rank": 14, "index_n_heads": 3, "index_head_dim": 32, "index_topk": 4, "hc_mult": 3}
        | {"rms_norm_eps": 1e-3, "rope_theta": 500.0, "compress_rope_theta": 900.0, "partial_rotary_factor": 0.5}
        | {"compress_ratios": [4, 128, 0, 4], "num_hash_layers": 1, "num_nextn_predict_layers": 1}
        | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
        (EP, PP),
        renamed=_V4_NAMES,
        more=_V4_MTP,
    ),
    "qwen4_exp_text": Bridged("qwen4_exp_text", "Qwen4ExpForCausalLM", "qwen", _QWEN4, (TP, EP)),
    "qwen4_exp": Bridged(
        "qwen4_exp", "Qwen4ExpForConditionalGeneration", "qwen", _with(_QWEN4 | _HALF_MROPE, _QWEN3_5_TOWER), (TP,)
    ),
    "glm5_next": Bridged(
        "glm5_next",
        "Glm5NextForConditionalGeneration",
        "glm5next",
        _with(_GLM5, _QWEN_TOWER | {"image_size": 8, "projection_intermediate_size": 22}),
        (TP, EP),
    ),
    "muse_glimmer": Bridged(
        "muse_glimmer",
        "MuseGlimmerForConditionalGeneration",
        "muse_glimmer",
        _with(_MUSE, _MUSE_TOWER, **_MUSE_ADAPTER),
    ),
    "muse_spark_text": Bridged("muse_spark_text", "MuseSparkForCausalLM", "muse_spark_open", _SPARK, **_WHOLE_EXPERTS),
    "muse_spark": Bridged(
        "muse_spark",
        "MuseSparkForConditionalGeneration",
        "muse_spark_open",
        _with(_SPARK, _MUSE_TOWER, audio_config=_MUSE_EARS, **_MUSE_ADAPTER),
        (PP,),
    ),
    "beam": Bridged("beam", "BeamForCausalLM", "beam", _BEAM, _SPARSE),
    "minimax_m3_vl": Bridged(
        "minimax_m3_vl",
        "MiniMaxM3SparseForConditionalGeneration",
        "minimax_m3",
        _with(_MINIMAX, _TOWER, projector_hidden_size=22),
        settings={"lightning_indexer_layers": [1, 3]},  # Bridge looks for their kind under an older name
    ),
    "inkling2": Bridged(
        "inkling2",
        "Inkling2ForConditionalGeneration",
        "inkling",
        _with(_INKLING | {"intermediate_size": 20, "sconv_kernel_size": 4}, _INKLING_TOWER),
        **_WHOLE_EXPERTS,
    ),
    "diffusion_gemma": Bridged(
        "diffusion_gemma",
        "DiffusionGemmaForBlockDiffusion",
        "diffusion_gemma",
        _with(_GEMMA4_MOE, _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 9}),
    ),
}
