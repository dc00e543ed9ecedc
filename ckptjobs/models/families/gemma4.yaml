name: Gemma 4
model_type: gemma4
extends: gemma4_text
values:
  root: "'model.language_model.'"
wrapper: language_model.
towers:
  vision_tower.: {hf: model.vision_tower.}
  embed_vision.: {hf: model.embed_vision.}
  audio_tower.: {hf: model.audio_tower.}
  embed_audio.: {hf: model.embed_audio.}
