# The norms of the queries and keys span all heads.
name: OLMoE
model_type: olmoe
architecture: OlmoeForCausalLM
extends: [parts/attention, parts/attention_bias, parts/qk_norms, parts/rotary, parts/swiglu, parts/experts, parts/bridge]
defaults:
  rms_norm_eps: 1e-5
  num_experts_per_tok: 8
values:
  sparse: true
settings:
  kv_channels: hidden_size // num_attention_heads
  ffn_hidden_size: moe_ffn_hidden_size
  moe_ffn_hidden_size: count(intermediate_size)
beyond_flags:
  clip_qkv: clip_qkv
modules:
  qk_norms:
    rules:
      q_layernorm.weight: {shape: [heads * head]}
      k_layernorm.weight: {shape: [groups * head]}
