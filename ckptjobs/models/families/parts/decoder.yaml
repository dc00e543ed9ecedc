# What every family has: embeddings, a stack of layers, a last norm and an output layer.
sections: [text_config]
defaults:
  rms_norm_eps: 1e-6
  tie_word_embeddings: false
  max_position_embeddings: 4096
values:
  layers: count(num_hidden_layers, 10000)
  root: "'model.'"
  head_root: "''"
  sparse: false
  has_attention: true
  norm_bias: normalization == 'LayerNorm'
settings:
  num_layers: layers
  hidden_size: count(hidden_size)
  normalization: "'RMSNorm'"
  norm_epsilon: number(rms_norm_eps)
  add_bias_linear: false
  untie_embeddings_and_output_weights: not tie_word_embeddings
  vocab_size: count(vocab_size)
  max_position_embeddings: count(max_position_embeddings)
places:
  model: {}
  layer: {megatron: decoder.layers.<layer>., hf: <root>layers.<layer>., count: layers}
  feed_forward: {megatron: decoder.layers.<layer>., hf: <root>layers.<layer>., count: layers}
modules:
  embedding:
    in: model
    hf: <root>
    rules:
      embedding.word_embeddings.weight: {hf: embed_tokens.weight, shape: [vocab_size, hidden_size], cut: rows}
  final_norm:
    in: model
    megatron: decoder.final_layernorm.
    hf: <root>norm.
    rules:
      weight: {shape: [hidden_size], bias: norm_bias}
  output:
    in: model
    hf: <head_root>
    when: untie_embeddings_and_output_weights
    rules:
      output_layer.weight: {hf: lm_head.weight, shape: [vocab_size, hidden_size], cut: rows}
  attention_norm:
    when: has_attention
    rules:
      input_layernorm.weight: {shape: [hidden_size], bias: norm_bias}
  mlp_norm:
    in: feed_forward
    rules:
      pre_mlp_layernorm.weight: {hf: post_attention_layernorm.weight, shape: [hidden_size], bias: norm_bias}
