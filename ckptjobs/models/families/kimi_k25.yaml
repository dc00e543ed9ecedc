# The published weights have `layers` and `mm_projector.pre_norm`, where transformers saves other names.
name: Kimi-K2.5
model_type: kimi_k25
extends: [kimi_k2, parts/bridge]
values:
  root: "'language_model.model.'"
  head_root: "'language_model.'"
  stack: "'blocks' if in_hf('language_model.model.blocks.') else 'layers'"
places:
  layer: {hf: <root><stack>.<layer>.}
  feed_forward: {hf: <root><stack>.<layer>.}
wrapper: language_model.
towers:
  vision_tower.patch_embed.proj.:
    hf: "vision_tower.<'encoder.' if in_hf('encoder.patch_embed.') else ''>patch_embed.proj."
  vision_tower.: {}
  mm_projector.pre_norm.: {hf: "<'model.' if in_hf('model.mm_projector.') else ''>mm_projector.pre_norm."}
  mm_projector.: {}
