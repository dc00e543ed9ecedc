# Several residual streams, which a hyper-connection mixes around each block.
extends: parts/always_paired
values:
  streams: mhc_num_residual_streams
settings:
  enable_mhc_connections: true
  mhc_num_residual_streams: count(hc_mult)
  mhc_sinkhorn_iterations: hc_sinkhorn_iters
modules:
  attention_connection:
    megatron: hyper_connection.
    hf: hc_attn_
    rules:
      mapping_proj.weight: {hf: fn, shape: [(2 + streams) * streams, streams * hidden_size]}
      bias: {hf: base, shape: [(2 + streams) * streams]}
      "alpha_{pre,post,res}": {hf: scale, shape: [{pre: 1, post: 1, res: 1}]}
  mlp_connection:
    in: feed_forward
    megatron: hyper_connection.
    hf: hc_ffn_
    rules:
      mapping_proj.weight: {hf: fn, shape: [(2 + streams) * streams, streams * hidden_size]}
      bias: {hf: base, shape: [(2 + streams) * streams]}
      "alpha_{pre,post,res}": {hf: scale, shape: [{pre: 1, post: 1, res: 1}]}
  attention_norm: {megatron: inner_layer.}
  mlp_norm: {megatron: inner_layer.}
