"""Manifests, their ledgers, and running their items locally or on Slurm."""
