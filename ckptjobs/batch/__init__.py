"""Manifests: which items they name, where each item stands, and carrying items out here or on Slurm.

document, settings, template, manifest, editing    the user's file
discovery, items, contents, provenance             what there is
ledger, history, rollbacks, clock                  what is remembered
rows, endings, judging, overdue, notices           the state of each item and run
chains, strays, survey                             the state of a whole manifest
attempts, slurm, submission, local, starting       starting items through submitit
task, launch, container, worker, hooks             one item, on its node
retention, keep, link, alerts                      what follows from the states
report, metrics, forecast, commands/               what the user sees
"""
