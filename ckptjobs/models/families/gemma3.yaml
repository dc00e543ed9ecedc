name: Gemma 3
model_type: gemma3
extends: gemma3_text
values:
  root: "'language_model.model.'"
  head_root: "'language_model.'"
  tower_width: vision_config.hidden_size or 768
wrapper: language_model.
towers:
  vision_tower.: {hf: "vision_tower.<'vision_model.' if in_hf('vision_tower.vision_model.') else ''>"}
modules:
  projector:
    in: model
    megatron: multi_modal_projector.
    hf: multi_modal_projector.
    when: in_hf('multi_modal_projector.') or in_megatron('multi_modal_projector.')
    rules:
      mm_soft_embed_norm.weight: {hf: mm_soft_emb_norm.weight, shape: [tower_width]}
      proj.weight: {hf: mm_input_projection_weight, shape: [hidden_size, tower_width], transposed: true, cut: rows}
