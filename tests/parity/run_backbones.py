"""Run by the peers' interpreter: prints the pooled features that transformers gives."""

import json
import sys

import numpy as np
import torch
import transformers

request = json.load(sys.stdin)
features = {}
for name in request["images"]:
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = (np.array(request["pixels"]) / 255 - processor.image_mean) / processor.image_std
    model = transformers.AutoModel.from_pretrained(name)
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
    output = model(pixel_values=torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2))
    is_resnet = model.config.model_type == "resnet"
    features[name] = (
        output.pooler_output.flatten(1) if is_resnet else output.last_hidden_state[:, 0]
    )

tokenizer = transformers.AutoTokenizer.from_pretrained(name := request["bert"])
inputs = tokenizer(
    request["texts"], padding=True, truncation=True, max_length=64, return_tensors="pt"
)
features[name] = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state[:, 0]
print(json.dumps({name: values.tolist() for name, values in features.items()}))
