# The published weights are a thinker's. transformers saves other names, with the projector apart from the tower.
name: Qwen3-ASR
model_type: qwen3_asr
extends: [qwen3, parts/thinker]
values:
  published: thinker_config and not in_hf('model.language_model.')
  root: "'thinker.model.' if published else 'model.language_model.'"
  head_root: "'thinker.' if published else ''"
towers:
  thinker.visual.: removed
  thinker.audio_model.: {hf: "<'thinker' if published else 'model'>.audio_tower."}
  thinker.audio_model.proj: {hf: model.multi_modal_projector.linear_, when: not published}
