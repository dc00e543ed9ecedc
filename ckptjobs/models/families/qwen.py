"""Qwen's families, and MiMo, which is Qwen2 with multi-token prediction."""

from collections.abc import Sequence
from dataclasses import replace

from ckptjobs.models.families.parts import (
    ATTENTION,
    EXPERTS,
    MTP,
    MTP_LAYER,
    NORMS,
    OUTPUT_PROJECTION,
    QK_NORMS,
    QWEN_SHARED_EXPERT,
    mlp,
)
from ckptjobs.models.family import Block, Family
from ckptjobs.models.rules import GatedQKV, Same, SwappedColumns

QWEN2 = Family(
    "Qwen2", (*NORMS, *ATTENTION, *mlp()), args={"add_qkv_bias": True}, defaults={"use_sliding_window": False}
)

QWEN2_MOE = Family(
    "Qwen2-MoE", (*QWEN2.layer, *EXPERTS, *QWEN_SHARED_EXPERT), defaults={**QWEN2.defaults, "qkv_bias": True}
)

QWEN3 = Family(
    "Qwen3", (*QWEN2.layer, *QK_NORMS), args={"qk_layernorm": True}, defaults={**QWEN2.defaults, "head_dim": 128}
)

QWEN3_MOE = Family("Qwen3-MoE", (*QWEN3.layer, *EXPERTS), args=QWEN3.args, defaults=QWEN2.defaults)

QWEN3_VL = replace(
    QWEN3,
    name="Qwen3-VL",
    root="model.language_model.",
    towers={"vision_model.": "model.visual.", "model.visual.": "model.visual."},
    defaults={**QWEN3.defaults, "rope_theta": 500000},
)

_MIMO_MTP = (
    Same("enorm.weight", "token_layernorm.weight"),
    Same("hnorm.weight", "hidden_layernorm.weight"),
    SwappedColumns("eh_proj.weight", "input_proj.weight"),
    Same("final_layernorm.weight", "final_layernorm.weight"),
)
MIMO = replace(
    QWEN2,
    name="MiMo",
    mtp=(Block(MTP, "model.mtp_layers.#.", _MIMO_MTP), Block(MTP_LAYER, "model.mtp_layers.#.", QWEN2.layer)),
)


def _hybrid_layer(*inputs: str) -> tuple[Same, ...]:
    """slime runs Hugging Face's own linear attention inside Megatron, and once did so for full attention too."""
    linear = ("A_log", "dt_bias", *(f"{name}.weight" for name in (*inputs, "conv1d", "norm", "out_proj")))
    full = (f"{name}.weight" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"))
    return (
        Same("self_attention.input_layernorm.weight", "input_layernorm.weight", beside="linear_attn.A_log"),
        *(Same(f"self_attention.linear_attn.{name}", f"linear_attn.{name}") for name in linear),
        *NORMS,
        GatedQKV("self_attention.linear_qkv.*", "self_attn.{q,k,v}_proj.*"),
        OUTPUT_PROJECTION,
        *QK_NORMS,
        *(Same(f"self_attention.self_attn.{name}", f"self_attn.{name}") for name in full),
        *mlp(),
    )


def _hybrid(name: str, layer: Sequence[Same], projection: type[Same], plugin: str) -> Family:
    own = (
        Same("enorm.weight", "pre_fc_norm_embedding.weight"),
        Same("hnorm.weight", "pre_fc_norm_hidden.weight"),
        projection("eh_proj.weight", "fc.weight"),
        Same("final_layernorm.weight", "norm.weight"),
    )
    return Family(
        name,
        layer,
        mtp=(Block(MTP, "mtp.", own), Block(MTP_LAYER, "mtp.layers.#.", layer)),
        args={
            "qk_layernorm": True,
            "attention_output_gate": True,
            "apply_layernorm_1p": True,  # Hugging Face's norms are zero-centred too
            "spec": [f"slime_plugins.models.{plugin}", f"get_{plugin}_spec"],
        },
        defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4, "norm_topk_prob": True},
    )


_SPARSE = (*EXPERTS, *QWEN_SHARED_EXPERT)
_QWEN3_5_LAYER = _hybrid_layer("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

QWEN3_NEXT = _hybrid(
    "Qwen3-Next", (*_hybrid_layer("in_proj_qkvz", "in_proj_ba"), *_SPARSE), SwappedColumns, "qwen3_next"
)
QWEN3_5_TEXT = _hybrid("Qwen3.5", _QWEN3_5_LAYER, Same, "qwen3_5")
QWEN3_5_MOE_TEXT = _hybrid("Qwen3.5-MoE", (*_QWEN3_5_LAYER, *_SPARSE), Same, "qwen3_5")
QWEN3_5, QWEN3_5_MOE = (
    replace(
        text,
        root="model.language_model.",
        towers={"model.visual.": "model.visual."},
        tower_args={"spec": ["slime_plugins.models.qwen3_5_vl", "get_qwen3_5_vl_model_provider"]},
    )
    for text in (QWEN3_5_TEXT, QWEN3_5_MOE_TEXT)
)
