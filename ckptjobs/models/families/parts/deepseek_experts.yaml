# DeepSeek's mixture: dense first layers, shared experts, and routing by groups with a scale.
extends: parts/shared_experts
defaults:
  first_k_dense_replace: 1
  n_shared_experts: 1
  routed_scaling_factor: 1
  n_group: 1
  topk_group: 1
values:
  grouped_routing: (n_group or 1) > 1
settings:
  num_experts: count(n_routed_experts or num_local_experts or num_experts)
  moe_layer_freq: from_layer(first_k_dense_replace)
  moe_router_topk_scaling_factor: number(routed_scaling_factor)
  moe_router_num_groups: count(n_group) if grouped_routing else null
  moe_router_group_topk: count(topk_group) if grouped_routing else null
