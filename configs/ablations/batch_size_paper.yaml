extends: batch_size
base: bases/paper.yaml
variants:
  "512": {batch_size: 512, steps: 1757812}
  "4096": {batch_size: 4096, steps: 219726}
  "8192": {batch_size: 8192, steps: 109863}
  "32768": {batch_size: 32768, steps: 27465}
