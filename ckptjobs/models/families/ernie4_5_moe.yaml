name: ERNIE 4.5 MoE
model_type: ernie4_5_moe
architecture: Ernie4_5_MoeForCausalLM
built_by: ernie45_decoder_block_spec
caveat: Megatron's router scores experts by a sigmoid and transformers' by a softmax, which only Megatron-Bridge 0.8 and later corrects
extends: [parts/attention, parts/rotary, parts/swiglu, parts/shared_experts, parts/sigmoid_router]
defaults:
  num_experts_per_tok: removed
  rms_norm_eps: 1e-5
  rope_parameters.rope_theta: 500000
  tie_word_embeddings: true
  moe_k: 6
  moe_num_shared_experts: 2
  moe_layer_start_index: 1
  moe_layer_interval: 1
values:
  past_the_last: from_layer(layers if moe_layer_end_index in [null, -1] else moe_layer_end_index + 1)
settings:
  rotary_interleaved: true
  num_experts: count(moe_num_experts)
  moe_layer_freq: both(both(from_layer(moe_layer_start_index), every(moe_layer_interval)), flipped(past_the_last))
  moe_router_topk: count(moe_k)
  moe_shared_expert_intermediate_size: moe_num_shared_experts * moe_ffn_hidden_size or null
server_keys: removed
unlisted: use_bias
modules:
  router_bias:
    rules:
      mlp.router.expert_bias: {hf: mlp.moe_statics.e_score_correction_bias, unsqueezed: true}
