title: Sigmoid against softmax by batch size, on equal numbers of pairs
base: bases/cpu.yaml
variants:
  "32": {batch_size: 32, log_every: 20, eval_every: 200}
  "128": {batch_size: 128}
  "512": {batch_size: 512, log_every: 2, eval_every: 12}
grid:
  loss.kind: [sigmoid, softmax]
