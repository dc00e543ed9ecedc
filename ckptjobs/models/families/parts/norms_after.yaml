# A norm after each block, which Megatron keeps in the block's last linear layer.
extends: parts/bridge
modules:
  norm_after_attention:
    rules:
      self_attention.linear_proj.post_layernorm.weight: {hf: post_attention_layernorm.weight, shape: [hidden_size]}
  norm_after_mlp:
    in: feed_forward
    rules:
      mlp.linear_fc2.post_layernorm.weight: {hf: post_feedforward_layernorm.weight, shape: [hidden_size]}
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {hf: pre_feedforward_layernorm.weight}
