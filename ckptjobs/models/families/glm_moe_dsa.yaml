name: GLM-MoE-DSA
model_type: glm_moe_dsa
architecture: GlmMoeDsaForCausalLM
extends: deepseek_v32
defaults:
  q_lora_rank: 2048
  rms_norm_eps: 1e-5
  n_group: 1
  topk_group: 1
values:
  period: index_topk_freq or 1
  first_period: 2 if index_skip_topk_offset == null else index_skip_topk_offset
  indexed: indexer_types[layer] != 'shared' if indexer_types else layer < first_period or (layer + 1 - first_period) % period == 0
settings:
  dsa_indexer_rope_interleaved: true if own_indexer else null
  dsa_indexer_topk_freq: period if own_indexer else null
  dsa_indexer_skip_topk_offset: index_skip_topk_offset if own_indexer else null
saved_keys: [index_n_heads, index_head_dim, index_topk, index_topk_freq, index_skip_topk_offset, indexer_types]
