steps: 9
epochs: null
batch_size: 16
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
log_every: 1
checkpoint_every: 2
keep_checkpoints: 1
eval_every: null
eval_limit: null
eval_config: null
profile_steps: 0
data:
  image_column: null
  text_column: null
  label_column: null
  negative_column: null
  image_root: null
  encoding: utf-8
  templates:
  - a photo of a {}.
  class_names: null
  tfds_dir: null
  source: <list>
  mixture: {}
  eval_source: null
  holdout: 0.0
  checked_records: 20000
  crop: 1.0
  flip: false
  stratify: false
  negatives_per_picture: 1
  shuffle_buffer: 250000
  shuffle_mib: 2048
  workers: null
  max_skip_rate: 0.1
loss: {}
compute:
  dtype: auto
  remat: none
  unroll: false
  attention: auto
  share_captions: false
  fsdp: 2
  peak_tflops: null
cluster:
  auto: false
  coordinator: null
  hosts: 1
  host: 0
objective:
- sigmoid
- term: Anchor
  weight: 0.1
  momentum: 0.5
hooks:
- fail
from_python:
  model: Noisy
  optimizer: optax
