# Experts that every token uses, joined into one MLP.
extends: parts/experts
values:
  shared_width: moe_shared_expert_intermediate_size
settings:
  moe_shared_expert_intermediate_size: (n_shared_experts or 0) * moe_ffn_hidden_size or null
modules:
  shared_experts:
    in: feed_forward
    megatron: mlp.shared_experts.
    hf: mlp.shared_experts.
    when: sparse and shared_width
    rules:
      linear_fc1.weight:
        hf: "{gate,up}_proj.weight"
        shape: [{gate: shared_width, up: shared_width}, hidden_size]
        cut: gated_rows
        bias: add_bias_linear
      linear_fc2.weight: {hf: down_proj.weight, shape: [hidden_size, shared_width], cut: columns, bias: add_bias_linear}
