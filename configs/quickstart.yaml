# A small model on built-in pictures of two shapes, scored on captions that it never saw.
steps: 500
batch_size: 128
model:
  preset: tiny
data:
  source: scenes
optimizer:
  learning_rate: 5.0e-3
compute:
  unroll: true
