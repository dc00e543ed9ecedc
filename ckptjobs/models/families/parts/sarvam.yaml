defaults:
  first_k_dense_replace: 1
  routed_scaling_factor: 2.5
  n_shared_experts: 1 if num_shared_experts == null else num_shared_experts
  n_group: 1
  topk_group: 1
