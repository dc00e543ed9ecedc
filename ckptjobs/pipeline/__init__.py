"""The one path from a checkpoint to a plan: sources, transforms and a target."""
