# As `finetune`, but only low-rank adapters, t and b are trained.
extends: finetune
lora_rank: 16
optimizer:
  learning_rate: 2.0e-4
