extends: negatives
base: bases/paper.yaml
variants:
  all: {}
  hardest 164: {loss.negatives: hardest, loss.keep: 164}
  random 164: {loss.negatives: random, loss.keep: 164}
  easiest 164: {loss.negatives: easiest, loss.keep: 164}
