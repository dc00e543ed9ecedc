"""Manifests: which items they name, where each item stands, and carrying items out here or on Slurm.

commands/      what the user types
scheduling/    starting items through submitit, pruning and alerts
task/          one item, on its node
status/        the state of each item, run and manifest
ledger/        what is remembered: attempts, history, rollbacks, and what a receipt says of its item
manifest/      the user's file, and the saves that it names
"""
