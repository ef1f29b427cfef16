steps: 60
epochs: null
batch_size: 64
micro_batch_size: null
batch_ramp: {}
seed: 0
init: null
init_text: true
lock_image: false
cache_images: true
lora_rank: null
dropout: 0.0
patch_drop: 0.0
unmasked_finish: 0.0
log_every: 30
checkpoint_every: 1000
keep_checkpoints: 2
eval_every: null
eval_limit: null
eval_config: null
profile_steps: 0
model:
  preset: tiny
  image:
    width: 8
    depth: 1
    heads: null
    mlp_dim: 8
    size: 8
    patch_size: 4
    projection: null
  text:
    width: 8
    depth: 1
    heads: null
    mlp_dim: 8
    length: null
    vocab_size: null
  image_tower: null
  text_tower: null
  tokenizer: null
data:
  image_column: null
  text_column: null
  label_column: null
  image_root: null
  encoding: utf-8
  templates:
  - a photo of a {}.
  class_names: null
  tfds_dir: null
  source: scenes:test
  mixture: {}
  eval_source: null
  holdout: 0.25
  checked_records: 20000
  crop: 1.0
  flip: false
  stratify: false
  shuffle_buffer: 250000
  shuffle_mib: 2048
  workers: null
  max_skip_rate: 0.1
loss:
  kind: sigmoid
  match_repeats: true
  backend: xla
  scale: null
  bias: null
  scale_policy: learned
  bias_policy: learned
  policy_every: 1000
  class_bias: false
  focal_gamma: 0.0
  direction: both
  negatives: all
  keep: null
  teacher: null
  teacher_weight: 1.0
  label_weight: 1.0
optimizer:
  kind: adamw
  learning_rate: 0.01
  warmup: 0.05
  weight_decay: 0.1
  b1: 0.9
  b2: 0.95
  clip_norm: 1.0
  image_lr_factor: null
  text_lr_factor: 1.0
  decay_image: null
compute:
  dtype: auto
  remat: none
  unroll: true
  attention: auto
  share_captions: true
  fsdp: 1
  peak_tflops: null
cluster:
  auto: false
  coordinator: null
  hosts: 1
  host: 0
