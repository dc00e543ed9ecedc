# Qwen2 with multi-token prediction. Its code is not in transformers.
name: MiMo
model_type: mimo
extends: [qwen2, parts/mtp]
places:
  mtp: {hf: model.mtp_layers.<depth>., copies: removed}
  mtp_layer: {hf: model.mtp_layers.<depth>.}
  mtp_feed_forward: {hf: model.mtp_layers.<depth>.}
modules:
  mtp:
    rules:
      enorm.weight: {hf: token_layernorm.weight}
      hnorm.weight: {hf: hidden_layernorm.weight}
      eh_proj.weight: {hf: {input_proj.weight: [hidden, embedding]}}
      final_layernorm.weight: {hf: final_layernorm.weight}
