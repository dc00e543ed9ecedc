"""The runs of rules that several families share."""

from collections.abc import Sequence

from ckptjobs.models.family import Block
from ckptjobs.models.rules import EachExpert, GluHalves, GroupedQKV, Same

NORMS = (
    Same("input_layernorm.weight", "input_layernorm.weight"),
    Same("pre_mlp_layernorm.weight", "post_attention_layernorm.weight"),
)
OUTPUT_PROJECTION = Same("self_attention.linear_proj.*", "self_attn.o_proj.*")
ATTENTION = (GroupedQKV("self_attention.linear_qkv.*", "self_attn.{q,k,v}_proj.*"), OUTPUT_PROJECTION)
QK_NORMS = (
    Same("self_attention.q_layernorm.weight", "self_attn.q_norm.weight"),
    Same("self_attention.k_layernorm.weight", "self_attn.k_norm.weight"),
)


def mlp(megatron: str = "mlp", hf: str = "mlp") -> tuple[Same, ...]:
    return (
        GluHalves(f"{megatron}.linear_fc1.*", f"{hf}.{{gate,up}}_proj.*"),
        Same(f"{megatron}.linear_fc2.*", f"{hf}.down_proj.*"),
    )


EXPERTS = (
    Same("mlp.router.weight", "mlp.gate.weight"),
    EachExpert("mlp.experts.linear_fc1.weight", "mlp.experts.#.{gate,up}_proj.weight", GluHalves),
    EachExpert("mlp.experts.linear_fc2.weight", "mlp.experts.#.down_proj.weight"),
    Same("mlp.experts.linear_fc1.weight", "mlp.experts.gate_up_proj"),
    Same("mlp.experts.linear_fc2.weight", "mlp.experts.down_proj"),
)
MIXTRAL_EXPERTS = (
    Same("mlp.router.weight", "block_sparse_moe.gate.weight"),
    EachExpert("mlp.experts.linear_fc1.weight", "block_sparse_moe.experts.#.{w1,w3}.weight", GluHalves),
    EachExpert("mlp.experts.linear_fc2.weight", "block_sparse_moe.experts.#.w2.weight"),
)
QWEN_SHARED_EXPERT = (
    *mlp("mlp.shared_experts", "mlp.shared_expert"),
    Same("mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight"),
)
DEEPSEEK_MLP = (
    *mlp(),
    *EXPERTS,
    *mlp("mlp.shared_experts", "mlp.shared_experts"),
    Same("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias"),
)

SIGMOID_ROUTER = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}

MTP, MTP_LAYER = "mtp.layers.#.", "mtp.layers.#.transformer_layer."
DEEPSEEK_MTP_COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def deepseek_mtp(layer: Sequence[Same]) -> tuple[Block, ...]:
    own = (
        Same("enorm.weight", "enorm.weight"),
        Same("hnorm.weight", "hnorm.weight"),
        Same("eh_proj.weight", "eh_proj.weight"),
        Same("final_layernorm.weight", "shared_head.norm.weight"),
    )
    return tuple(
        Block(at, "model.layers.#.", rules, after_layers=True) for at, rules in ((MTP, own), (MTP_LAYER, layer))
    )
