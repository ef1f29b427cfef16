"""Prints the image → text R@1 of an open_clip checkpoint, among the distinct held-out captions.

accuracy_open_clip.py FOLDER CHECKPOINT
"""

import sys

import open_clip
import pandas
import torch
from PIL import Image

folder, checkpoint = sys.argv[1:]
model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
open_clip.load_checkpoint(model.eval(), checkpoint)
table = pandas.read_csv(f"{folder}/test.csv", keep_default_na=False)
answers, captions = pandas.factorize(table["title"])
pixels = torch.stack([transform(Image.open(path)) for path in table["filepath"]])
with torch.inference_mode():
    images = torch.cat([model.encode_image(batch) for batch in pixels.split(256)])
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(list(captions))
    best = (images @ model.encode_text(tokens, normalize=True).T).argmax(1)
print((best.numpy() == answers).mean())
