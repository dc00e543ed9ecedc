# Qwen3's vision tower. Bridge makes it of Megatron's layers, and slime runs transformers' own module.
extends: parts/megatron_tower
values:
  own_tower: in_megatron('vision_model.decoder.')
places:
  deepstack:
    when: own_tower
    count: len(vision_config.deepstack_visual_indexes or [])
    megatron: vision_model.decoder.deepstack_merger_list.<layer>.
    hf: model.visual.deepstack_merger_list.<layer>.
modules:
  patches:
    rules:
      pos_embed.weight: {shape: [vision_config.num_position_embeddings, tower]}
  deepstack:
    in: deepstack
    rules:
      patch_norm.weight: {hf: norm.weight, shape: [merged], bias: true}
      linear_fc1.weight: {shape: [merged, merged], cut: rows, bias: true}
      linear_fc2.weight: {shape: [vision_config.out_hidden_size, merged], cut: columns, bias: true}
