# Emoji pictures and their names from scratch on a CPU. examples/prepare_emoji.py writes the table.
steps: 800
batch_size: 128
model:
  preset: tiny
  image: {width: 96, depth: 3, heads: 3, mlp_dim: 192}
  text: {length: 16, vocab_size: 2048, width: 96, heads: 3, mlp_dim: 192}
data:
  source: datasets/emoji/pairs.csv
  holdout: 0.1
optimizer:
  learning_rate: 3.0e-3
compute:
  unroll: true
