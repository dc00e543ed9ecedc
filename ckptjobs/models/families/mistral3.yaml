name: Mistral 3
model_type: mistral3
extends: [mistral, parts/bridge]
defaults:
  head_dim: 128
  sliding_window: removed
  rms_norm_eps: 1e-5
  tie_word_embeddings: not in_hf('lm_head.')
values:
  root: "'language_model.model.'"
  head_root: "'language_model.'"
wrapper: language_model.
towers:
  vision_tower.: {}
  multi_modal_projector.: {}
