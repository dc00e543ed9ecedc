"""What can be made of a checkpoint that holds a peft adapter."""
