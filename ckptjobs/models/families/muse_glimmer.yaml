name: Muse Glimmer
model_type: muse_glimmer
extends: parts/muse
values:
  root: "'model.language_model.'"
towers:
  vision_tower.: {hf: model.vision_tower.}
  vision_adapter.: {hf: model.vision_adapter.}
  vision_projection.: {hf: model.vision_projection.}
modules:
  norms_after:
    rules:
      self_attention.post_layernorm.weight: {hf: post_attention_layernorm.weight, shape: [hidden_size]}
      mlp.post_layernorm.weight: {hf: post_feedforward_layernorm.weight, shape: [hidden_size]}
