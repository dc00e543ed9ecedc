# Multi-token prediction: for each `depth`, three norms, a projection, and a layer like the model's last.
# These are DeepSeek's names, which go on counting from the last layer.
places:
  mtp:
    mtp: true
    megatron: mtp.layers.<depth>.
    hf: <root>layers.<layers + depth>.
    copies: {embed_tokens.weight: embedding.word_embeddings.weight, shared_head.head.weight: output_layer.weight}
  mtp_layer:
    mtp: true
    holds: layer
    megatron: mtp.layers.<depth>.transformer_layer.
    hf: <root>layers.<layers + depth>.
  mtp_feed_forward:
    mtp: true
    holds: feed_forward
    megatron: mtp.layers.<depth>.transformer_layer.
    hf: <root>layers.<layers + depth>.
    values: {sparse: "moe_layer_freq and moe_layer_freq[-1]"}
modules:
  mtp:
    in: mtp
    rules:
      enorm.weight: {shape: [hidden_size]}
      hnorm.weight: {shape: [hidden_size]}
      eh_proj.weight: {shape: [hidden_size, {embedding: hidden_size, hidden: hidden_size}], cut: rows}
      final_layernorm.weight: {hf: shared_head.norm.weight, shape: [hidden_size]}
