title: A learned, frozen or reset bias, each from the prior
base: bases/cpu.yaml
settings: {loss.bias: prior, loss.policy_every: 50}
grid:
  loss.bias_policy: [learned, frozen, reset]
