# A mixture of experts with a softmax router. Hugging Face has the experts one by one, or stacked.
extends: parts/mlp
defaults:
  num_experts_per_tok: 2
values:
  sparse: moe_layer_freq[layer]
  expert_width: moe_ffn_hidden_size
  expert_input: hidden_size
settings:
  ffn_hidden_size: count(intermediate_size or moe_intermediate_size)
  num_experts: count(num_experts or num_local_experts or n_routed_experts)
  moe_layer_freq: from_layer(0)
  moe_ffn_hidden_size: count(moe_intermediate_size)
  moe_router_topk: count(num_experts_per_tok)
  moe_router_score_function: "'softmax'"
  moe_router_pre_softmax: not norm_topk_prob
modules:
  router:
    in: feed_forward
    megatron: mlp.router.
    hf: mlp.gate.
    when: sparse
    rules:
      weight: {shape: [num_experts, hidden_size], bias: add_bias_linear}
  experts:
    in: feed_forward
    megatron: mlp.experts.
    hf: mlp.experts.
    when: sparse
    experts: num_experts
    rules:
      linear_fc1.weight:
        hf: "<expert>.{gate,up}_proj.weight"
        or: {hf: gate_up_proj}
        shape: [{gate: expert_width, up: expert_width}, expert_input]
        cut: gated_rows
      linear_fc2.weight:
        hf: <expert>.down_proj.weight
        or: {hf: down_proj}
        shape: [expert_input, expert_width]
        cut: columns
