extends: optimizer
base: bases/paper.yaml
