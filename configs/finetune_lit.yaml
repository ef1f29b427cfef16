# As `finetune`, but the image tower is locked, and embeds each picture only once.
extends: finetune
lock_image: true
optimizer:
  learning_rate: 2.0e-5
compute:
  remat: none
