extends: focal
base: bases/paper.yaml
settings: {loss.policy_every: 1000}
