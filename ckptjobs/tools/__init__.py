"""Commands that read checkpoints and write nothing."""
