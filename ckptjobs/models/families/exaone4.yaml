# There are norms after the blocks, and none before them.
name: EXAONE 4
model_type: exaone4
architecture: Exaone4ForCausalLM
extends: [parts/exaone, parts/norms_after]
modules:
  attention_norm: removed
  mlp_norm: removed
