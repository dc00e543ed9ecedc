# Gemma 4's mixture, run as an encoder and as a decoder. Hugging Face saves each layer's scalar for both.
name: DiffusionGemma
model_type: diffusion_gemma
extends: gemma4_text
defaults:
  enable_moe_block: true
  attention_k_eq_v: true
  hidden_size_per_layer_input: 0
  num_kv_shared_layers: 0
values:
  root: "'model.decoder.'"
wrapper: language_model.
towers:
  vision_tower.: {hf: model.encoder.vision_tower.}
  embed_vision.: {hf: model.encoder.embed_vision.}
  self_conditioning.: {hf: model.decoder.self_conditioning.}
places:
  encoder_layer:
    count: layers
    hf: model.encoder.language_model.layers.<layer>.
    copies: {layer_scalar: decoder.layers.<layer>.layer_scalar}
