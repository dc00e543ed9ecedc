"""Trainers that build their own models, and so have their own names for the weights. Each is one YAML file here."""
