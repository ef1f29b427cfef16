extends: beta2
base: bases/paper.yaml
