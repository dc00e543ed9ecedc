# One shared expert, whose output has a gate.
extends: parts/shared_experts
settings:
  moe_shared_expert_intermediate_size: count(shared_expert_intermediate_size)
  moe_shared_expert_gate: true
modules:
  shared_experts: {hf: mlp.shared_expert.}
  shared_expert_gate:
    in: feed_forward
    when: sparse
    rules:
      mlp.shared_experts.gate_weight: {hf: mlp.shared_expert_gate.weight, shape: [1, hidden_size]}
