# Fashion-MNIST from scratch on a CPU, with class names as captions. It reads the data set through
# TFDS; examples/prepare_fashion_mnist.py builds this folder.
steps: 1200
batch_size: 256
log_every: 20
model:
  preset: tiny
  image: {size: 28, patch_size: 7, width: 96, depth: 4, heads: 3, mlp_dim: 192}
  text: {length: 12, depth: 1}
data:
  source: datasets/fashion_mnist
  flip: true
optimizer:
  learning_rate: 5.0e-3
compute:
  unroll: true
