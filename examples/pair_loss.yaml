# From the root of the repository: siglip ablate examples/pair_loss.yaml --workdir DIR
title: The squared hinge against the sigmoid loss
base: quickstart
seeds: 0
variants:
  sigmoid: {}
  squared hinge: {objective: "examples/pair_loss.py:squared_hinge"}
