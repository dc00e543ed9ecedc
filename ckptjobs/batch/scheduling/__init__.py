"""Starting the items that are due, here or on Slurm, and pruning and alerting around that."""
