# DeepSeek-V3 under another name. Its code is not in transformers.
name: Kimi-K2
model_type: kimi_k2
extends: deepseek_v3
defaults:
  n_group: 1
