"""Adam's state in Megatron's checkpoints: read from every form, and written in the one that loads at any degrees."""
