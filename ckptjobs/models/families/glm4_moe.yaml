name: GLM-4-MoE
model_type: glm4_moe
architecture: Glm4MoeForCausalLM
rank: 3
extends:
  [parts/attention, parts/qk_norms, parts/partial_rotary, parts/swiglu, parts/deepseek_experts, parts/sigmoid_router,
   parts/mtp]
defaults:
  rope_parameters.partial_rotary_factor: 0.5
  rms_norm_eps: 1e-5
  num_experts_per_tok: 8
settings:
  add_qkv_bias: bool(attention_bias)
  qk_layernorm: bool(use_qk_norm)
