# Megatron trains the thinker alone. A talker comes from the origin, or is dropped.
extends: parts/bridge
sections: [thinker_config, text_config]
defaults:
  rope_parameters.rope_theta: 1e6
values:
  root: "'thinker.model.'"
  head_root: "'thinker.'"
wrapper: thinker.language_model.
towers:
  thinker.visual.: {}
  thinker.audio_model.: {hf: thinker.audio_tower.}
