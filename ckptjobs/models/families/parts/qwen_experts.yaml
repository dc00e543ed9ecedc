# Qwen's mixture, in which some layers may be dense.
extends: parts/experts
defaults:
  decoder_sparse_step: 1
  norm_topk_prob: false
settings:
  moe_layer_freq: both(all_but(mlp_only_layers or []), every(decoder_sparse_step))
