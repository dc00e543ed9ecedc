# Qwen's names for multi-token prediction.
extends: parts/mtp
places:
  mtp: {hf: mtp., copies: removed}
  mtp_layer: {hf: mtp.layers.<depth>.}
  mtp_feed_forward: {hf: mtp.layers.<depth>.}
modules:
  mtp:
    rules:
      enorm.weight: {hf: pre_fc_norm_embedding.weight}
      hnorm.weight: {hf: pre_fc_norm_hidden.weight}
      eh_proj.weight: {hf: fc.weight}
      final_layernorm.weight: {hf: norm.weight}
