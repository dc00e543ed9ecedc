"""What a training run holds: weights, float32 masters and Adam's state."""
