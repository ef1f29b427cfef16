# The tiny preset and the paper's optimiser settings, on emoji and their names, which all differ.
# examples/prepare_emoji.py writes the table.
epochs: 12
batch_size: 128
log_every: 5
eval_every: 50
keep_checkpoints: 1
model:
  preset: tiny
data:
  source: datasets/emoji/pairs.csv
  holdout: 0.15
optimizer:
  kind: adamw
  learning_rate: 2.0e-3
compute:
  unroll: true
