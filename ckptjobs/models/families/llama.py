"""Llama, and the families that add little to its layer."""

from ckptjobs.models.families.parts import ATTENTION, MIXTRAL_EXPERTS, NORMS, SIGMOID_ROUTER, mlp
from ckptjobs.models.family import Family
from ckptjobs.models.rules import Same, TransposedExperts

LLAMA = Family("Llama", (*NORMS, *ATTENTION, *mlp()))

MISTRAL = Family("Mistral", LLAMA.layer, defaults={"num_key_value_heads": 8, "sliding_window": 4096})

MIXTRAL = Family(
    "Mixtral",
    (*NORMS, *ATTENTION, *MIXTRAL_EXPERTS),
    defaults={"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "norm_topk_prob": True},
)

MINIMAX_M2 = Family(
    "MiniMax-M2",
    (
        *MIXTRAL.layer,
        Same("self_attention.q_norm.weight", "self_attn.q_norm.weight"),
        Same("self_attention.k_norm.weight", "self_attn.k_norm.weight"),
        Same("mlp.router.expert_bias", "block_sparse_moe.e_score_correction_bias"),
    ),
    args={
        **SIGMOID_ROUTER,
        "qk_layernorm": True,
        "spec": ["slime_plugins.models.minimax_m2", "get_minimax_m2_layer_spec"],
    },
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6, "norm_topk_prob": True},
)

GPT_OSS = Family(
    "GPT-OSS",
    (
        *NORMS,
        *ATTENTION,
        Same("self_attention.core_attention.softmax_offset", "self_attn.sinks"),
        Same("mlp.router.*", "mlp.router.*"),
        TransposedExperts("mlp.experts.linear_fc1.weight", "mlp.experts.gate_up_proj", alternating=True),
        TransposedExperts("mlp.experts.linear_fc1.bias", "mlp.experts.gate_up_proj_bias", alternating=True),
        TransposedExperts("mlp.experts.linear_fc2.weight", "mlp.experts.down_proj"),
        Same("mlp.experts.linear_fc2.bias", "mlp.experts.down_proj_bias"),
    ),
    args={
        "add_bias_linear": True,
        "softmax_type": "learnable",
        "swiglu": False,
        "quick_geglu": True,
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": 7.0,
    },
    defaults={
        "head_dim": 64,
        "rope_theta": 150000,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "norm_topk_prob": True,
    },
)
