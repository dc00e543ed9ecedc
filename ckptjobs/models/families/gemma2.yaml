name: Gemma 2
model_type: gemma2
architecture: Gemma2ForCausalLM
extends: [parts/gemma, parts/rotary, parts/window, parts/norms_after]
defaults:
  sliding_window: 4096
  query_pre_attn_scalar: 256
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0
settings:
  query_pre_attn_scalar: count(query_pre_attn_scalar)
  attn_logit_softcapping: number(attn_logit_softcapping) if attn_logit_softcapping else null
  final_logit_softcapping: number(final_logit_softcapping) if final_logit_softcapping else null
