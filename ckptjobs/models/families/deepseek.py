"""DeepSeek-V3 and its kin, which have latent attention."""

from dataclasses import replace

from ckptjobs.models.families.parts import (
    DEEPSEEK_MLP,
    DEEPSEEK_MTP_COPIES,
    NORMS,
    OUTPUT_PROJECTION,
    SIGMOID_ROUTER,
    deepseek_mtp,
)
from ckptjobs.models.family import Family
from ckptjobs.models.rules import RotaryRowsLast, Same

_LAYER = (
    *NORMS,
    Same("self_attention.linear_q_proj.weight", "self_attn.q_proj.weight"),
    Same("self_attention.linear_q_down_proj.weight", "self_attn.q_a_proj.weight"),
    Same("self_attention.q_layernorm.weight", "self_attn.q_a_layernorm.weight"),
    Same("self_attention.linear_q_up_proj.weight", "self_attn.q_b_proj.weight"),
    Same("self_attention.linear_kv_down_proj.weight", "self_attn.kv_a_proj_with_mqa.weight"),
    Same("self_attention.kv_layernorm.weight", "self_attn.kv_a_layernorm.weight"),
    Same("self_attention.linear_kv_up_proj.weight", "self_attn.kv_b_proj.weight"),
    OUTPUT_PROJECTION,
    *DEEPSEEK_MLP,
)
DEEPSEEK_V3 = Family(
    "DeepSeek-V3",
    _LAYER,
    mtp=deepseek_mtp(_LAYER),
    mtp_copies=DEEPSEEK_MTP_COPIES,
    args={**SIGMOID_ROUTER, "multi_latent_attention": True, "qk_layernorm": True},
    defaults={"first_k_dense_replace": 3, "n_shared_experts": 1, "q_lora_rank": 1536, "routed_scaling_factor": 2.5},
)

KIMI_K2 = replace(DEEPSEEK_V3, name="Kimi-K2")

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    name="GLM-4-MoE-Lite",
    defaults={"first_k_dense_replace": 1, "n_shared_experts": 1, "q_lora_rank": 768, "rms_norm_eps": 1e-5},
)

_INDEXED_LAYER = (
    *_LAYER,
    RotaryRowsLast("self_attention.wq_b.weight", "self_attn.indexer.wq_b.weight"),
    RotaryRowsLast("self_attention.wk.weight", "self_attn.indexer.wk.weight"),
    RotaryRowsLast("self_attention.k_norm.*", "self_attn.indexer.k_norm.*"),
    Same("self_attention.weights_proj.weight", "self_attn.indexer.weights_proj.weight"),
)
DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    name="DeepSeek-V3.2",
    layer=_INDEXED_LAYER,
    mtp=deepseek_mtp(_INDEXED_LAYER),
    args={**DEEPSEEK_V3.args, "spec": ["slime_plugins.models.glm5.glm5", "get_glm5_spec"]},
)

GLM_MOE_DSA = replace(DEEPSEEK_V32, name="GLM-MoE-DSA")
