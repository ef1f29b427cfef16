# B/16 from scratch on 9 billion pairs (arXiv 2303.15343, section 4.2). Set data.source.
# It is scored on held-out pairs or, with `--eval_config imagenet`, as the paper is.
steps: 274658
batch_size: 32768
log_every: 50
eval_every: 10000
model:
  preset: B/16
  text: {length: 16}
  tokenizer: google/siglip-base-patch16-224  # the paper's 32,000 pieces, learnt on English C4
data:
  holdout: auto  # the source's own validation or test split, or else 2,000 pictures
  shuffle_mib: 16384  # room for the default shuffle_buffer, 250,000 pairs, at up to 34 kB each
loss:
  scale: 10.0
  bias: -10.0
  match_repeats: false
optimizer:
  kind: adafactor
  learning_rate: 1.0e-3
  weight_decay: 0.1  # the paper's 1e-4, which is not multiplied by the peak rate
compute:
  remat: full
