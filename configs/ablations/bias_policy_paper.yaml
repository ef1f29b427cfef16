extends: bias_policy
base: bases/paper.yaml
settings: {loss.bias: prior, loss.policy_every: 1000}
