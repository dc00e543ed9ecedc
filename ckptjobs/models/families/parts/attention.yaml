# Grouped-query attention. For each key-value head in turn, Megatron has its queries, its key and its value.
extends: parts/decoder
values:
  heads: num_attention_heads
  groups: num_query_groups
  head: kv_channels
settings:
  num_attention_heads: count(num_attention_heads, 4096)
  group_query_attention: num_query_groups != num_attention_heads
  num_query_groups: count(num_key_value_heads or num_attention_heads)
  kv_channels: count(head_dim or hidden_size // num_attention_heads, 4096)
  add_qkv_bias: false
limits:
  the attention heads do not fall evenly into the key-value heads: num_attention_heads % num_query_groups
modules:
  attention:
    megatron: self_attention.
    hf: self_attn.
    when: has_attention
    rules:
      linear_qkv.weight:
        hf: "{q,k,v}_proj.weight"
        shape: [{q: heads * head, k: groups * head, v: groups * head}, hidden_size]
        groups: groups
        cut: rows
        bias: add_qkv_bias or add_bias_linear
      linear_proj.weight: {hf: o_proj.weight, shape: [hidden_size, heads * head], cut: columns, bias: add_bias_linear}
