"""A tiny Hugging Face model of each family. No two sizes are equal, apart from the square mixture's."""

import copy
import json
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import save_file

from tests.helpers import hf_weights, randomized

TOKENS = torch.tensor([[3, 97, 14, 15, 92, 65, 35, 89, 79]])

_TEXT = {"hidden_size": 24, "intermediate_size": 44, "num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT |= {"head_dim": 16, "num_hidden_layers": 3, "vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1}
_TEXT |= {"eos_token_id": 2, "rms_norm_eps": 3e-6, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_MOE = {"moe_intermediate_size": 14, "num_experts_per_tok": 2}
_QWEN_MOE = {**_MOE, "num_experts": 6, "shared_expert_intermediate_size": 18}
_ROUTED = {**_MOE, "n_routed_experts": 6, "n_shared_experts": 2, "routed_scaling_factor": 1.5, "n_group": 1}
_ROUTED |= {"topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {**_ROUTED, "head_dim": None, "num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 22}
_LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 12}
_INDEXED = {**_LATENT, "index_n_heads": 3, "index_head_dim": 26, "index_topk": 32}
_HYBRID = {"linear_key_head_dim": 5, "linear_value_head_dim": 7, "linear_num_key_heads": 3, "linear_num_value_heads": 9}
_HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 10, "num_heads": 2, "out_hidden_size": 24}
_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
_YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 500.0}
_YARN |= {"original_max_position_embeddings": 4096}


def _mrope(*section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(section), **more}}


@dataclass(frozen=True)
class Tiny:
    kind: str
    sizes: dict = field(default_factory=dict)
    called: str | None = None
    """The `model_type` of a model whose code is not in transformers, and whose main layers are those of `kind`."""
    mtp: str | None = None
    """Whose names the multi-token-prediction layer has."""
    vision: bool = False

    def build(self):
        text = copy.deepcopy(
            {name: value for name, value in (_TEXT | self.sizes).items() if name != "head_dim" or value}
        )
        sizes = {"text_config": text, "vision_config": _VISION} if self.vision else text
        config = transformers.AutoConfig.for_model(self.kind, **{"tie_word_embeddings": False, **sizes})
        auto = transformers.AutoModelForImageTextToText if self.vision else transformers.AutoModelForCausalLM
        return randomized(auto.from_config(config, attn_implementation="eager", experts_implementation="eager"))

    def save(self, folder):
        """Write the model's folder, and give its logits."""
        model = self.build()
        model.save_pretrained(folder)
        if self.called:
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"model_type": self.called}))
        if self.mtp:
            weights = {name: tensor.clone() for name, tensor in hf_weights(folder).items()}
            save_file(weights | _mtp_layer(weights, self.mtp), folder / "model.safetensors", {"format": "pt"})
        with torch.no_grad():
            return model(TOKENS, use_cache=False).logits


MTP_NAMES = {
    "deepseek": ("model.layers.3.", "model.layers.3.", ["enorm", "hnorm", "shared_head.norm", "eh_proj"]),
    "mimo": (*["model.mtp_layers.0."] * 2, ["token_layernorm", "hidden_layernorm", "final_layernorm", "input_proj"]),
    "qwen": ("mtp.layers.0.", "mtp.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]),
}
"""The inner layer's prefix, the prefix of the rest, and what Megatron calls enorm, hnorm, final_layernorm, eh_proj."""


def _mtp_layer(weights, style):
    """transformers builds no such layer, so this one has new values in the shapes of layer 1."""
    inner, outer, own = MTP_NAMES[style]
    shapes = {inner + name.partition("layers.1.")[2]: t.shape for name, t in weights.items() if "layers.1." in name}
    shapes |= {f"{outer}{name}.weight": (24, 48) if name == own[-1] else (24,) for name in own}
    generator = torch.Generator().manual_seed(3)
    layer = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    if style == "deepseek":
        layer[outer + "embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        layer[outer + "shared_head.head.weight"] = weights["lm_head.weight"].clone()
    return layer


MODELS = {
    "llama": Tiny("llama", {"rope_parameters": _LLAMA3, "max_position_embeddings": 65536}),
    "llama with biases": Tiny("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "mistral": Tiny("mistral", {"sliding_window": 5}),
    "gpt2": Tiny("gpt2", {"n_inner": 44, "n_positions": 33, "layer_norm_epsilon": 3e-6, "tie_word_embeddings": True}),
    "qwen2": Tiny("qwen2", {"tie_word_embeddings": True}),
    "qwen3": Tiny("qwen3"),
    "mimo": Tiny("qwen2", called="mimo", mtp="mimo"),
    "glm4": Tiny("glm4"),
    "qwen3_vl": Tiny("qwen3_vl", _mrope(4, 2, 2), vision=True),
    "qwen3_5": Tiny("qwen3_5", _HYBRID | _mrope(1, 1, 0, partial_rotary_factor=0.25), vision=True, mtp="qwen"),
    "qwen3_5_text": Tiny("qwen3_5_text", _HYBRID | _mrope(1, 1, 0, partial_rotary_factor=0.25)),
    "mixtral": Tiny("mixtral", {"num_local_experts": 6}),
    "qwen2_moe": Tiny("qwen2_moe", {**_QWEN_MOE, "mlp_only_layers": [1]}),
    "qwen3_moe": Tiny("qwen3_moe", {**_MOE, "num_experts": 12, "norm_topk_prob": True}),
    "glm4_moe": Tiny("glm4_moe", {**_ROUTED, "use_qk_norm": True, "attention_bias": True}, mtp="deepseek"),
    "minimax_m2": Tiny("minimax_m2", {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "gpt_oss": Tiny("gpt_oss", {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 5}),
    "gpt_oss, square": Tiny("gpt_oss", {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 24}),
    "deepseek_v3": Tiny("deepseek_v3", {**_LATENT, "rope_parameters": _YARN, "n_group": 2}, mtp="deepseek"),
    "kimi_k2": Tiny("deepseek_v3", {**_LATENT, "q_lora_rank": None}, called="kimi_k2"),
    "glm4_moe_lite": Tiny("glm4_moe_lite", _LATENT),
    "deepseek_v32": Tiny("deepseek_v32", _INDEXED),
    "glm_moe_dsa": Tiny("glm_moe_dsa", _INDEXED),
    "qwen3_next": Tiny("qwen3_next", _HYBRID | _QWEN_MOE, mtp="qwen"),
    "qwen3_5_moe": Tiny(
        "qwen3_5_moe", _HYBRID | _QWEN_MOE | _mrope(1, 1, 0, partial_rotary_factor=0.25), vision=True, mtp="qwen"
    ),
    "qwen3_5_moe_text": Tiny("qwen3_5_moe_text", _HYBRID | _QWEN_MOE | _mrope(1, 1, 0, partial_rotary_factor=0.25)),
}
