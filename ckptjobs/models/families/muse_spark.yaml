name: Muse Spark
model_type: muse_spark
extends: muse_spark_text
values:
  root: "'model.language_model.'"
towers:
  vision_tower.: {hf: model.vision_tower.}
  vision_adapter.: {hf: model.vision_adapter.}
  vision_projection.: {hf: model.vision_projection.}
  audio_tower.: {hf: model.audio_tower.}
