"""What is known of models: rules, families, FP8, LoRA and rotary rows. Nothing here knows a file or a folder."""
