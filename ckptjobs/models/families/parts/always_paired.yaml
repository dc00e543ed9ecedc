# Megatron has the family only as a hybrid model, with two layers for each of Hugging Face's.
extends: [parts/paired, parts/bridge]
values:
  paired: true
