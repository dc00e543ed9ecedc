# A vision tower made of Megatron's layers. Hugging Face has all queries, all keys and all values in one tensor.
values:
  root: "'model.language_model.'"
  own_tower: in_hf('model.visual.') or in_megatron('vision_model.')
  tower: vision_config.hidden_size
  tower_mlp: vision_config.intermediate_size
  tower_groups: vision_config.num_key_value_heads or vision_config.num_heads
  tower_kv: tower // vision_config.num_heads * tower_groups
  merge: vision_config.spatial_merge_size or 2
  merged: tower * merge * merge
  patch: vision_config.patch_size
  tower_norm_bias: true
unlisted: true
wrapper: language_model.
places:
  tower: {when: own_tower, megatron: vision_model., hf: model.visual.}
  tower_layer:
    when: own_tower
    count: vision_config.depth
    megatron: vision_model.decoder.layers.<layer>.
    hf: model.visual.blocks.<layer>.
modules:
  patches:
    in: tower
    rules:
      patch_embed.proj.weight:
        shape: [tower, vision_config.in_channels or 3, vision_config.temporal_patch_size or 2, patch, patch]
        bias: tower_norm_bias
  tower_layer:
    in: tower_layer
    rules:
      input_layernorm.weight: {hf: norm1.weight, shape: [tower], bias: tower_norm_bias}
      self_attention.linear_qkv.weight:
        hf: attn.qkv.weight
        shape: [{q: tower, k: tower_kv, v: tower_kv}, tower]
        groups: tower_groups
        cut: rows
        bias: true
      self_attention.linear_proj.weight: {hf: attn.proj.weight, shape: [tower, tower], cut: columns, bias: true}
      pre_mlp_layernorm.weight: {hf: norm2.weight, shape: [tower], bias: tower_norm_bias}
      mlp.linear_fc1.weight: {shape: [tower_mlp, tower], cut: gated_rows, bias: true}
      mlp.linear_fc2.weight: {shape: [tower, tower_mlp], cut: columns, bias: true}
  merger:
    in: tower
    megatron: merger.
    hf: merger.
    rules:
      patch_norm.weight: {hf: norm.weight, shape: [tower], bias: tower_norm_bias}
      linear_fc1.weight: {shape: [merged, merged], cut: rows, bias: true}
      linear_fc2.weight: {shape: [vision_config.out_hidden_size, merged], cut: columns, bias: true}
