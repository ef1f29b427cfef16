title: The optimiser's β₂
base: bases/cpu.yaml
grid:
  optimizer.b2: [0.95, 0.999]
