# A norm on each head's query and key.
settings:
  qk_layernorm: true
modules:
  qk_norms:
    megatron: self_attention.
    hf: self_attn.
    when: has_attention and qk_layernorm
    rules:
      q_layernorm.weight: {hf: q_norm.weight, shape: [head], bias: norm_bias}
      k_layernorm.weight: {hf: k_norm.weight, shape: [head], bias: norm_bias}
