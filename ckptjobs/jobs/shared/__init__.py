"""Where formats meet layouts: checkpoints as whole models, and the outputs that several jobs write."""
