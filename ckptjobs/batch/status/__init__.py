"""The state of each item, each run and a whole manifest, and how it is shown."""
