"""All that is known of each trainer's checkpoints. `registry` lists the trainers, and nothing else detects a format."""
