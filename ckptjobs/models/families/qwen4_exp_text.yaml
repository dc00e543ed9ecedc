# Qwen3.5's mixture with hyper-connections in place of its norms, an indexer, and tables of n-grams in some layers.
# Each head of a table has the next prime number of rows.
name: Qwen4-Exp
model_type: qwen4_exp_text
architecture: Qwen4ExpForCausalLM
extends: [qwen3_5_moe_text, parts/bridge]
defaults:
  num_experts_per_tok: 10
  norm_topk_prob: true
  hc_count: 4
  hc_lowrank: 320
  ple_conv_kernel_size: 4
  ngram_size: 3
  heads_per_ngram: 8
  ngram_vocab_size_base: 20000000
  make_ngram_vocab_size_divisible_by: 128
  seed: 1234
  split_ngram_parts: 512
values:
  own_delta_net: true
  paired: false
  wide: mhc_num_residual_streams * hidden_size
  low_rank: mhc_gated_residual_rank
  ngram_heads: (ple_ngram_size - 1) * ple_heads_per_ngram
  ngram_words: sum(primes(ple_ngram_vocab_size_base, index(ple_layer_ids, layer + 1) * ngram_heads, ngram_heads))
  ngram_rows: -(-ngram_words // ple_ngram_vocab_divisible_by) * ple_ngram_vocab_divisible_by
settings:
  spec: removed
  hetereogenous_dist_checkpoint: true
  moe_router_pre_softmax: not norm_topk_prob
  linear_attention_output_gate_activation: output_gate_type or 'silu'
  mhc_num_residual_streams: count(hc_count)
  mhc_gated_residual_rank: count(hc_lowrank)
  qsa_indexer_n_heads: indexer_n_heads
  qsa_indexer_kv_heads: indexer_kv_heads if qsa_indexer_n_heads else null
  qsa_indexer_head_dim: indexer_head_dim
  qsa_indexer_budget: indexer_budget
  qsa_indexer_compress_ratio: indexer_compress_ratio
  ple_layer_ids: ple_layer_ids or null
  ple_embed_dim: count(ple_embed_dim or hidden_size)
  ple_conv_kernel_size: count(ple_conv_kernel_size)
  ple_ngram_size: count(ngram_size, 16)
  ple_heads_per_ngram: count(heads_per_ngram, 64)
  ple_ngram_vocab_size_base: count(ngram_vocab_size_base)
  ple_ngram_vocab_divisible_by: count(make_ngram_vocab_size_divisible_by)
  ple_seed: seed
  ple_eos_token_id: eos_token_id
places:
  mtp: removed
  mtp_layer: removed
  mtp_feed_forward: removed
modules:
  mtp: removed
  attention_norm: removed
  mlp_norm: removed
  final_norm:
    megatron: decoder.final_norm.
    hf: <root>hyper_connection_mixer.
    rules:
      weight: removed
      hc_norm.weight: {shape: [wide]}
      input_mix_weight_down.weight: {shape: [low_rank, wide]}
      input_mix_weight_up.weight: {shape: [wide, low_rank]}
  attention_connection:
    megatron: self_attention_hyper_connection.
    hf: attn_hyper_connection.
    rules:
      hc_norm.weight: {shape: [wide]}
      input_mix_weight_down.weight: {shape: [low_rank, wide]}
      input_mix_weight_up.weight: {shape: [wide, low_rank]}
      block_inject_weight.weight: {shape: [mhc_num_residual_streams, wide]}
  mlp_connection:
    megatron: mlp_hyper_connection.
    hf: mlp_hyper_connection.
    rules:
      hc_norm.weight: {shape: [wide]}
      input_mix_weight_down.weight: {shape: [low_rank, wide]}
      input_mix_weight_up.weight: {shape: [wide, low_rank]}
      block_inject_weight.weight: {shape: [mhc_num_residual_streams, wide]}
  indexer:
    megatron: self_attention.indexer.
    hf: self_attn.indexer.
    when: has_attention and qsa_indexer_n_heads
    rules:
      index_qk_proj.weight: {shape: [(qsa_indexer_n_heads + qsa_indexer_kv_heads) * qsa_indexer_head_dim, hidden_size]}
      q_layernorm.weight: {shape: [qsa_indexer_head_dim]}
      k_layernorm.weight: {shape: [qsa_indexer_head_dim]}
  ngrams:
    megatron: per_layer_embedding.
    hf: ple.
    when: layer + 1 in (ple_layer_ids or [])
    rules:
      ple_embedding.ngram_embedding.weight:
        hf: ple_embedding.ngram_embedding.shard_<shard>.weight
        shards: split_ngram_parts
        or: {hf: ple_embedding.ngram_embedding.weight}
        shape: [ngram_rows, ple_embed_dim // ngram_heads]
        cut: rows
      ple_embedding.layer_multipliers: {shape: [ple_ngram_size]}
      ple_embedding.ngram_heads_vocab_sizes: {shape: [ngram_heads]}
      ple_embedding.ngram_heads_offsets: {shape: [ngram_heads]}
      key_proj.weight: {shape: [wide, ple_embed_dim]}
      value_proj.weight: {shape: [hidden_size, ple_embed_dim]}
      norm_key.weight: {shape: [wide]}
      norm_query.weight: {shape: [wide]}
      norm_conv.weight: {shape: [wide]}
      conv1d.weight: {shape: [wide, 1, ple_conv_kernel_size]}
