extends: bias_scale
base: bases/paper.yaml
