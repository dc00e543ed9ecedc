# DeepSeek's attention, whose queries, keys and values pass through a low rank.
extends: parts/decoder
defaults:
  rope_parameters.rope_type: "'default'"
  rope_parameters.rope_theta: 10000
values:
  heads: num_attention_heads
  query_rows: heads * (qk_head_dim + qk_pos_emb_head_dim)
  scaling: rope_parameters.rope_type
  yarn: scaling == 'yarn'
settings:
  num_attention_heads: count(num_attention_heads, 4096)
  multi_latent_attention: true
  qk_layernorm: true
  q_lora_rank: count(q_lora_rank) if q_lora_rank else null
  kv_lora_rank: count(kv_lora_rank)
  qk_head_dim: count(qk_nope_head_dim)
  qk_pos_emb_head_dim: count(qk_rope_head_dim)
  v_head_dim: count(v_head_dim)
  kv_channels: v_head_dim
  position_embedding_type: "'rope'"
  rotary_base: int(number(rope_parameters.rope_theta))
  rope_type: "'yarn' if yarn else 'rope'"
  rotary_scaling_factor: number(rope_parameters.factor or 1) if yarn else null
  original_max_position_embeddings: count(rope_parameters.original_max_position_embeddings or 4096) if yarn else null
  beta_fast: number(rope_parameters.beta_fast) if yarn and rope_parameters.beta_fast not in [null, 32] else null
  beta_slow: number(rope_parameters.beta_slow) if yarn and rope_parameters.beta_slow not in [null, 1] else null
  mscale: number(rope_parameters.mscale or 1) if yarn else null
  mscale_all_dim: number(rope_parameters.mscale_all_dim or 0) if yarn else null
limits:
  rope_interleave is false, but Megatron's latent attention has its rotary rows interleaved: rope_interleave == false
beyond_flags:
  <scaling> rotary scaling: scaling not in ['default', 'yarn']
  attention_factor of YaRN: yarn and rope_parameters.attention_factor
  unrounded bands of YaRN: yarn and rope_parameters.truncate == false
unlisted: attention_bias
modules:
  attention:
    megatron: self_attention.
    hf: self_attn.
    when: has_attention
    rules:
      linear_q_proj.weight: {hf: q_proj.weight, shape: [query_rows, hidden_size], cut: rows, when: not q_lora_rank}
      linear_kv_down_proj.weight:
        hf: kv_a_proj_with_mqa.weight
        shape: [kv_lora_rank + qk_pos_emb_head_dim, hidden_size]
        cut: rows_if_local
      kv_layernorm.weight: {hf: kv_a_layernorm.weight, shape: [kv_lora_rank]}
      linear_kv_up_proj.weight:
        hf: kv_b_proj.weight
        shape: [heads * (qk_head_dim + v_head_dim), kv_lora_rank]
        cut: rows
      linear_proj.weight: {hf: o_proj.weight, shape: [hidden_size, heads * v_head_dim], cut: columns}
  low_rank_queries:
    megatron: self_attention.
    hf: self_attn.
    when: has_attention and q_lora_rank
    rules:
      linear_q_down_proj.weight: {hf: q_a_proj.weight, shape: [q_lora_rank, hidden_size], cut: rows_if_local}
      q_layernorm.weight: {hf: q_a_layernorm.weight, shape: [q_lora_rank]}
      linear_q_up_proj.weight: {hf: q_b_proj.weight, shape: [query_rows, q_lora_rank], cut: rows}
