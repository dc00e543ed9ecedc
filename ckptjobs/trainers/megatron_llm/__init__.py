"""epfLLM's Megatron-LLM, a fork from before Megatron Core."""
