"""GLM-4 and GLM-4-MoE. The later GLM models are of DeepSeek's kind."""

from ckptjobs.models.families.parts import (
    ATTENTION,
    DEEPSEEK_MLP,
    DEEPSEEK_MTP_COPIES,
    NORMS,
    QK_NORMS,
    SIGMOID_ROUTER,
    deepseek_mtp,
)
from ckptjobs.models.family import Family
from ckptjobs.models.rules import Same

GLM4 = Family(
    "GLM-4",
    (
        *NORMS,
        *ATTENTION,
        Same("post_self_attn_layernorm.weight", "post_self_attn_layernorm.weight"),
        Same("mlp.linear_fc1.weight", "mlp.gate_up_proj.weight"),
        Same("mlp.linear_fc2.weight", "mlp.down_proj.weight"),
        Same("post_mlp_layernorm.weight", "post_mlp_layernorm.weight"),
    ),
    args={
        "rotary_interleaved": True,
        "post_self_attn_layernorm": True,
        "post_mlp_layernorm": True,
        "spec": ["slime_plugins.models.glm4", "get_glm_spec"],
    },
    defaults={"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": True, "rms_norm_eps": 1.5625e-07},
)

_MOE_LAYER = (*NORMS, *ATTENTION, *QK_NORMS, *DEEPSEEK_MLP)
GLM4_MOE = Family(
    "GLM-4-MoE",
    _MOE_LAYER,
    mtp=deepseek_mtp(_MOE_LAYER),
    mtp_copies=DEEPSEEK_MTP_COPIES,
    args=SIGMOID_ROUTER,
    defaults={"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_shared_experts": 1},
)
