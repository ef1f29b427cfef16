"""Times open_clip's own WebDataset loader for input.py. Runs in the peers' environment."""

import json
import logging
import sys
import time
import warnings

import input_memory
import open_clip
import torch
from open_clip_train.data import get_wds_dataset
from open_clip_train.params import parse_args


def speed(
    source: str, size: int, batch_size: int, seconds: float, warm_up: float, workers: int
) -> dict:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    flags = {"train-data": source, "train-num-samples": 10**9}
    flags |= {"batch-size": batch_size, "workers": workers}
    args = parse_args([f"--{name}={value}" for name, value in flags.items()])
    args.distributed, args.world_size, args.rank = False, 1, 0
    # Its training default: a crop to 90-100% of the area, resized bicubically.
    transform = open_clip.image_transform(size, is_train=True)
    tokenizer = open_clip.SimpleTokenizer(context_length=64)
    traits = open_clip.get_model_traits(open_clip.create_model("ViT-S-32-alt"))  # any plain CLIP
    data = get_wds_dataset(args, transform, True, tokenizer=tokenizer, model_traits=traits)
    loader = iter(data.dataloader)

    def pairs_within(seconds: float) -> int:
        """In whole rounds of the workers, whose batches come at about the same time."""
        pairs, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            for _ in range(max(workers, 1)):
                next(loader)
                pairs += batch_size
        return pairs

    next(loader)
    pairs_within(warm_up)
    start, start_cpu = time.perf_counter(), time.process_time()
    pairs = pairs_within(seconds)
    rate, cpu = pairs / (time.perf_counter() - start), time.process_time() - start_cpu
    return {"rate": rate, "cpu": 1e6 * cpu / pairs, "memory": input_memory.megabytes()}


if __name__ == "__main__":
    print(json.dumps(speed(**json.loads(sys.argv[1]))))
