"""Whether new pairs still look like those that a model was accepted on."""
