name: Hunyuan V3
model_type: hy_v3
architecture: HYV3ForCausalLM
extends:
  [parts/attention, parts/attention_bias, parts/qk_norms, parts/rotary, parts/swiglu, parts/shared_experts,
   parts/sigmoid_router, parts/mtp]
defaults:
  head_dim: 128
  rms_norm_eps: 1e-5
  rope_parameters.rope_theta: 11158840
  num_experts_per_tok: 8
  num_shared_experts: 1
  router_scaling_factor: 2.826
  first_k_dense_replace: 1
settings:
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or from_layer(first_k_dense_replace)
  moe_shared_expert_intermediate_size: num_shared_experts * moe_ffn_hidden_size or null
  moe_router_topk_scaling_factor: number(router_scaling_factor)
places:
  mtp: {copies: removed}
modules:
  router: {hf: mlp.router.gate.}
  router_bias:
    rules:
      mlp.router.expert_bias: {hf: mlp.expert_bias}
  shared_experts: {hf: mlp.shared_mlp.}
  mtp:
    rules:
      final_layernorm.weight: {hf: final_layernorm.weight}
