# Megatron's command line cannot build such a model.
beyond_flags:
  own layers, which only Megatron-Bridge builds: true
