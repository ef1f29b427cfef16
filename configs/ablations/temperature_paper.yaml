extends: temperature
base: bases/paper.yaml
