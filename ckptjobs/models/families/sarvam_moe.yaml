name: Sarvam MoE
model_type: sarvam_moe
architecture: Glm4MoeForCausalLM
extends: [glm4_moe, parts/sarvam]
defaults:
  head_dim: 64
  rms_norm_eps: 1e-6
  rope_parameters.rope_theta: 8e6
  rope_parameters.partial_rotary_factor: 1
  use_qk_norm: true
  num_experts_per_tok: 6
modules:
  embedding:
    rules:
      embedding.word_embeddings.weight: {hf: word_embeddings.weight}
  attention:
    hf: attention.
    rules:
      linear_qkv.weight: {hf: query_key_value.weight}
      linear_proj.weight: {hf: dense.weight}
  qk_norms:
    hf: attention.
    rules:
      q_layernorm.weight: {hf: query_layernorm.weight}
      k_layernorm.weight: {hf: key_layernorm.weight}
  router_bias:
    rules:
      mlp.router.expert_bias: {hf: mlp.gate.expert_bias}
