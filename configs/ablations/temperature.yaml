title: Initial temperature of the softmax loss
base: bases/cpu.yaml
settings: {loss.kind: softmax}
variants:
  τ = 0.01: {loss.scale: 100}
  τ = 0.07: {loss.scale: 14.29}
  τ = 0.2: {loss.scale: 5}
  τ = 1: {loss.scale: 1}
