# L/16 at 256 px and 64 tokens, on 40 billion pairs (arXiv 2303.15343, section 4.6). Set data.source.
extends: siglip_b16
steps: 1220703
micro_batch_size: 8192
model:
  preset: L/16
  text: {length: 64}
compute:
  fsdp: 8
