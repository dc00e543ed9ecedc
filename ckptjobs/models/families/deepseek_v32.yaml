# DeepSeek-V3 with an indexer, which chooses the tokens to attend to.
name: DeepSeek-V3.2
model_type: deepseek_v32
architecture: DeepseekV32ForCausalLM
rank: 4
extends: [deepseek_v3, parts/paired]
defaults:
  index_topk: 2048
values:
  own_indexer: in_megatron('.core_attention.indexer.')
  indexed: true
  old_indexer: own_indexer and in_args('dsa_indexer_n_heads') and not in_args('dsa_indexer_rope_interleaved')
  index_rotary: qk_pos_emb_head_dim
  index_plain: index_head_dim - index_rotary
settings:
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or from_layer(first_k_dense_replace)
  spec: ["'slime_plugins.models.glm5.glm5'", "'get_glm5_spec'"]
  dsa_indexer_n_heads: count(index_n_heads) if own_indexer else null
  dsa_indexer_head_dim: count(index_head_dim) if own_indexer else null
  dsa_indexer_topk: count(index_topk) if own_indexer else null
  dsa_indexer_rope_interleaved: false if own_indexer else null
  dsa_indexer_topk_freq: 1 if own_indexer else null
saved_keys: [index_n_heads, index_head_dim, index_topk]
limits:
  an older megatron-core trained the indexer with its rotary rows last, and no rule of ours reorders those: old_indexer
places:
  mtp_layer:
    values: {indexed: true}
modules:
  attention:
    rules:
      kv_layernorm.weight: {separate: own_indexer}
  low_rank_queries:
    rules:
      q_layernorm.weight: {separate: own_indexer}
  indexer:
    megatron: self_attention.core_attention.indexer.
    hf: self_attn.indexer.
    when: indexed and own_indexer
    rules:
      linear_wq_b.weight: {hf: wq_b.weight, shape: [index_n_heads * index_head_dim, q_lora_rank]}
      linear_wk.weight: {hf: wk.weight, shape: [index_head_dim, hidden_size]}
      k_norm.weight: {shape: [index_head_dim], bias: true}
      linear_weights_proj.weight: {hf: weights_proj.weight, shape: [index_n_heads, hidden_size]}
  slime_indexer:  # in each head, slime has the rotary rows last and Hugging Face has them first
    megatron: self_attention.
    hf: self_attn.indexer.
    when: indexed and not own_indexer
    rules:
      wq_b.weight:
        hf: {wq_b.weight: [rotary, plain]}
        hf_groups: index_n_heads
        shape: [{plain: index_n_heads * index_plain, rotary: index_n_heads * index_rotary}, q_lora_rank]
        groups: index_n_heads
      wk.weight: {hf: {wk.weight: [rotary, plain]}, shape: [{plain: index_plain, rotary: index_rotary}, hidden_size]}
      k_norm.weight:
        hf: {k_norm.weight: [rotary, plain]}
        shape: [{plain: index_plain, rotary: index_rotary}]
        bias: true
      weights_proj.weight: {shape: [index_n_heads, hidden_size]}
