# A router that scores by a sigmoid, with a bias that only chooses. Megatron normalises two or more chosen scores.
extends: parts/experts
defaults:
  norm_topk_prob: true
settings:
  moe_router_score_function: "'sigmoid'"
  moe_router_pre_softmax: true
  moe_router_enable_expert_bias: true
server_keys:
  scoring_func: "'sigmoid'"
  topk_method: "'noaux_tc'"
beyond_flags:
  unnormalised router scores: not norm_topk_prob and moe_router_topk > 1
  normalised score of a single expert: norm_topk_prob and moe_router_topk == 1
modules:
  router_bias:
    in: feed_forward
    when: sparse
    rules:
      mlp.router.expert_bias: {hf: mlp.gate.e_score_correction_bias, shape: [num_experts]}
