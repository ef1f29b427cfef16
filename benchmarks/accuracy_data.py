"""One data set and one pair of towers, written out so that both trainers read the same files."""

import csv
import json

from PIL import Image

from siglip_jax.data.batches import ordered_batches
from siglip_jax.data.sources import open_splits
from siglip_jax.train.config_file import load_config
from siglip_jax.train.networks.choice import starting_model


def prepare(name, folder):
    """Writes the splits of a shipped config as train.csv and test.csv, with pictures at the
    model's size so that neither trainer waits for decoding, and its towers in open_clip's terms."""
    if (folder / "open_clip_config.json").exists():
        return
    (folder / "images").mkdir(parents=True, exist_ok=True)
    config = load_config(name)
    splits = open_splits(config.data)
    spec, _ = starting_model(config, splits[0])
    for split, source in zip(("train", "test"), splits, strict=True):
        rows = [("filepath", "title")]
        for batch in ordered_batches(source, spec.image, 256):
            for record, pixels in zip(batch.records, batch.pixels, strict=True):
                rows.append((folder.resolve() / f"images/{split}{len(rows)}.bmp", record.texts[0]))
                Image.fromarray(pixels).save(rows[-1][0])
        with open(folder / f"{split}.csv", "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    _write_open_clip_model(spec, folder)


def _write_open_clip_model(spec, folder):
    """As open_clip's ViT-B-16-SigLIP, with other sizes and the tokenizer that we would learn."""
    image, text, tokenizer = spec.config.image, spec.config.text, spec.tokenizer
    model = {
        "embed_dim": image.width,
        "init_logit_bias": -10,
        "custom_text": True,
        "vision_cfg": {
            "image_size": image.size,
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": {
                "img_size": image.size,
                "patch_size": image.patch_size,
                "embed_dim": image.width,
                "depth": image.depth,
                "num_heads": image.heads,
                "mlp_ratio": image.mlp_dim / image.width,
            },
        },
        "text_cfg": {
            "context_length": text.length,
            "vocab_size": text.vocab_size,
            "hf_tokenizer_name": str(folder),
            "width": text.width,
            "heads": text.heads,
            "layers": text.depth,
            "mlp_ratio": text.mlp_dim / text.width,
            "no_causal_mask": True,
            "proj_bias": True,
            "pool_type": "last",
            "norm_kwargs": {"eps": 1e-6},
        },
    }
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    tokens = {"pad_token": tokenizer.pad_token, "eos_token": tokenizer.end_token}
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    for name, content in (
        ("tokenizer", {"tokenizer_class": "PreTrainedTokenizerFast", **tokens}),
        ("open_clip", {"model_cfg": model, "preprocess_cfg": preprocessing}),
    ):
        (folder / f"{name}_config.json").write_text(json.dumps(content))
