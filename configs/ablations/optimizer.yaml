title: Muon against AdamW
base: bases/cpu.yaml
grid:
  optimizer.kind: [adamw, muon]
