"""The steps that change a model on its way to a target."""
