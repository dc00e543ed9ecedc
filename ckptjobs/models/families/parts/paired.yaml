# Megatron's hybrid model has two layers for each of Hugging Face's: attention, then the MLP.
values:
  paired: in_megatron('decoder.final_norm.')
places:
  layer: {megatron: decoder.layers.<2 * layer if paired else layer>.}
  feed_forward: {megatron: decoder.layers.<2 * layer + 1 if paired else layer>.}
  mtp_layer: {megatron: "mtp.layers.<depth>.<'mtp_model_layer.layers.0.' if paired else 'transformer_layer.'>"}
  mtp_feed_forward: {megatron: "mtp.layers.<depth>.<'mtp_model_layer.layers.1.' if paired else 'transformer_layer.'>"}
modules:
  final_norm: {megatron: "decoder.<'final_norm' if paired else 'final_layernorm'>."}
