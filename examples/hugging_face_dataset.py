"""Fine-tune a trained model on a Hugging Face dataset that has pictures and captions.

Usage: hugging_face_dataset.py MODEL DATASET OUT_FOLDER
"""

import sys

import datasets

import siglip_jax

name, dataset_name, out = sys.argv[1:]
model = siglip_jax.load(name)
dataset = datasets.load_dataset(dataset_name, split="train")

# A fifth of the pictures is kept out of training, and scored before and after it.
data = {"source": dataset, "holdout": 0.2}
result = siglip_jax.fit(model, data, f"{out}/run", epochs=2, batch_size=16)
before, after = (scores["image_to_text_r1"] for scores in (result.scores_before, result.scores))
print(f"R@1 went from {before:.2f} to {after:.2f}")

model.save(f"{out}/model")  # siglip_jax.load, and every command, opens this folder
