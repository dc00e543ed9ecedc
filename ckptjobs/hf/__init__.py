"""Hugging Face models: their folders, configs and tokenizers, and all calls into transformers."""
