name: Qwen2-Audio
model_type: qwen2_audio
extends: [qwen2, parts/bridge]
defaults:  # the published config leaves out what equals these
  hidden_size: 4096
  num_hidden_layers: 32
  num_attention_heads: 32
values:
  root: "'language_model.model.model.' if in_hf('language_model.model.model.') else 'language_model.model.'"
  head_root: "'language_model.'"
wrapper: language_model.
towers:
  audio_tower.: {}
  multi_modal_projector.: {}
