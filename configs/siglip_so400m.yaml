# So400m/14 with 256 patches, trained as L/16 is (arXiv 2303.15343, section 4.6). Set data.source.
extends: siglip_l16
model:
  preset: So400m/14
