title: Which negatives to keep
base: bases/cpu.yaml
variants:
  all: {}
  hardest 8: {loss.negatives: hardest, loss.keep: 8}
  random 8: {loss.negatives: random, loss.keep: 8}
  easiest 8: {loss.negatives: easiest, loss.keep: 8}
