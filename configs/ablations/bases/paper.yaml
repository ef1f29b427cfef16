# B/16 on 900 million pairs at a batch of 8k, as in the paper's Table 4. Set data.source.
extends: siglip_b16
steps: 109863
batch_size: 8192
eval_every: 5000
loss: {scale: null, bias: null}
