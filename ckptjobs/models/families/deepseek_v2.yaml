name: DeepSeek-V2
model_type: deepseek_v2
architecture: DeepseekV2ForCausalLM
rank: 2
extends: [parts/latent_attention, parts/swiglu, parts/deepseek_experts]
defaults:
  num_key_value_heads: num_attention_heads
  q_lora_rank: 1536
  first_k_dense_replace: 0
  n_shared_experts: 2
values:
  grouped_routing: topk_method == 'group_limited_greedy'
settings:
  moe_router_pre_softmax: true
server_keys:
  scoring_func: "'softmax'"
  topk_method: "'greedy'"
  moe_layer_freq: 1
beyond_flags:
  normalised router scores: norm_topk_prob
  choice of groups by their best expert: grouped_routing and moe_router_topk // moe_router_group_topk > 1
