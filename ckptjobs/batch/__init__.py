"""Manifests: which items they name, where each item stands, and carrying items out here or on Slurm.

document, settings, template, manifest    the user's file
items, provenance, ledger                 what there is
rows, endings, survey                     the state of each item
attempts, slurm, submission, local        starting items through submitit
task, launch, container, worker           one item, on its node
retention, keep, report, commands/        pruning, and what the user sees
"""
