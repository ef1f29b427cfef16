title: Initial bias and scale
base: bases/cpu.yaml
grid:
  loss.bias: [none, 0, -10, prior, calibrated]
  loss.scale: [10, 1]
