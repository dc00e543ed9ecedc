unlisted: add_qkv_bias != add_bias_linear
name: Llama
model_type: llama
architecture: LlamaForCausalLM
rank: 1
sections: [text_config]
defaults:
  rms_norm_eps: 1e-6
  tie_word_embeddings: false
  max_position_embeddings: 4096
  attention_bias: false
  rope_parameters.rope_type: '''default'''
  rope_parameters.rope_theta: 10000
  rope_parameters.low_freq_factor: 1.0 if llama3 else null
  rope_parameters.high_freq_factor: 4.0 if llama3 else null
  rope_parameters.original_max_position_embeddings: 8192 if llama3 else null
values:
  layers: count(num_hidden_layers, 10000)
  root: '''model.'''
  head_root: ''''''
  sparse: false
  has_attention: true
  norm_bias: normalization == 'LayerNorm'
  heads: num_attention_heads
  groups: num_query_groups
  head: kv_channels
  scaling: rope_parameters.rope_type
  yarn: scaling == 'yarn'
  llama3: scaling == 'llama3'
  factor: number(rope_parameters.factor or 1)
  original_length: rope_parameters.original_max_position_embeddings
  own_mscale: yarn and rope_parameters.mscale and rope_parameters.mscale_all_dim
  bands: [rope_parameters.low_freq_factor, rope_parameters.high_freq_factor, original_length]
  width: ffn_hidden_size
settings:
  num_layers: layers
  hidden_size: count(hidden_size)
  normalization: '''RMSNorm'''
  norm_epsilon: number(rms_norm_eps)
  add_bias_linear: bool(mlp_bias)
  untie_embeddings_and_output_weights: not tie_word_embeddings
  vocab_size: count(vocab_size)
  max_position_embeddings: count(max_position_embeddings)
  num_attention_heads: count(num_attention_heads, 4096)
  group_query_attention: num_query_groups != num_attention_heads
  num_query_groups: count(num_key_value_heads or num_attention_heads)
  kv_channels: count(head_dim or hidden_size // num_attention_heads, 4096)
  add_qkv_bias: bool(attention_bias)
  position_embedding_type: '''yarn'' if yarn else ''rope'''
  rotary_base: int(number(rope_parameters.rope_theta))
  rotary_percent: 1.0
  use_rope_scaling: llama3 or null
  rope_scaling_factor: factor if llama3 else null
  rotary_seq_len_interpolation_factor: int(factor) if scaling == 'linear' else null
  rotary_scaling_factor: factor if yarn else null
  yarn_original_max_position_embeddings: count(original_length or 4096) if yarn else null
  yarn_beta_fast: number(rope_parameters.beta_fast or 32) if yarn else null
  yarn_beta_slow: number(rope_parameters.beta_slow or 1) if yarn else null
  yarn_correction_range_round_to_int: rope_parameters.truncate != false if yarn else null
  mscale: number(rope_parameters.mscale) if own_mscale else null
  mscale_all_dim: number(rope_parameters.mscale_all_dim) if own_mscale else null
  ffn_hidden_size: count(intermediate_size)
  swiglu: true
places:
  model: {}
  layer:
    megatron: decoder.layers.<layer>.
    hf: <root>layers.<layer>.
    count: layers
  feed_forward:
    megatron: decoder.layers.<layer>.
    hf: <root>layers.<layer>.
    count: layers
modules:
  embedding:
    in: model
    hf: <root>
    rules:
      embedding.word_embeddings.weight:
        hf: embed_tokens.weight
        shape: [vocab_size, hidden_size]
        cut: rows
  final_norm:
    in: model
    megatron: decoder.final_layernorm.
    hf: <root>norm.
    rules:
      weight:
        shape: [hidden_size]
        bias: norm_bias
  output:
    in: model
    hf: <head_root>
    when: untie_embeddings_and_output_weights
    rules:
      output_layer.weight:
        hf: lm_head.weight
        shape: [vocab_size, hidden_size]
        cut: rows
  attention_norm:
    when: has_attention
    rules:
      input_layernorm.weight:
        shape: [hidden_size]
        bias: norm_bias
  mlp_norm:
    in: feed_forward
    rules:
      pre_mlp_layernorm.weight:
        hf: post_attention_layernorm.weight
        shape: [hidden_size]
        bias: norm_bias
  attention:
    megatron: self_attention.
    hf: self_attn.
    when: has_attention
    rules:
      linear_qkv.weight:
        hf: '{q,k,v}_proj.weight'
        shape: [{q: heads * head, k: groups * head, v: groups * head}, hidden_size]
        groups: groups
        cut: rows
        bias: add_qkv_bias or add_bias_linear
      linear_proj.weight:
        hf: o_proj.weight
        shape: [hidden_size, heads * head]
        cut: columns
        bias: add_bias_linear
  mlp:
    in: feed_forward
    megatron: mlp.
    hf: mlp.
    when: not sparse
    rules:
      linear_fc1.weight:
        hf: '{gate,up}_proj.weight'
        shape: [{gate: width, up: width}, hidden_size]
        cut: gated_rows
        bias: add_bias_linear
      linear_fc2.weight:
        hf: down_proj.weight
        shape: [hidden_size, width]
        cut: columns
        bias: add_bias_linear
limits:
  the attention heads do not fall evenly into the key-value heads: num_attention_heads % num_query_groups
  hidden_act is <hidden_act>, but this family's Megatron layout is for silu: hidden_act not in [null, 'silu', 'swish']
beyond_flags:
  <scaling> rotary scaling: scaling not in ['default', 'mrope', 'llama3', 'yarn', 'linear']
  fractional rotary scaling: scaling == 'linear' and factor % 1
  bands of rotary scaling: llama3 and bands != [1.0, 4.0, 8192]
