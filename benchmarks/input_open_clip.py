"""Times open_clip's own training loader for input.py. Runs in the peers' environment."""

import json
import logging
import sys
import time
import warnings

import open_clip
import torch
from open_clip_train.data import get_csv_dataset
from open_clip_train.params import parse_args


def pictures_per_second(
    table: str, size: int, batch_size: int, batches: int, warm_up: int, workers: int
) -> float:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "'pin_memory'")
    flags = {
        "train-data": table,
        "csv-separator": ",",
        "batch-size": batch_size,
        "workers": workers,
    }
    args = parse_args([f"--{name}={value}" for name, value in flags.items()])
    args.distributed, args.world_size, args.rank = False, 1, 0
    # Its training default: a crop to 90-100% of the area, resized bicubically.
    transform = open_clip.image_transform(size, is_train=True)
    tokenizer = open_clip.SimpleTokenizer(context_length=64)
    traits = open_clip.get_model_traits(open_clip.create_model("ViT-S-32-alt"))  # any plain CLIP
    data = get_csv_dataset(args, transform, True, tokenizer=tokenizer, model_traits=traits)
    loader = iter(data.dataloader)
    for _ in range(warm_up):
        next(loader)
    start = time.perf_counter()
    for _ in range(batches):
        next(loader)
    return batches * batch_size / (time.perf_counter() - start)


if __name__ == "__main__":
    print(pictures_per_second(**json.loads(sys.argv[1])))
