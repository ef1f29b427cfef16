"""A whole fp32 training step of B/16 on the CPU, beside open_clip's.

    python benchmarks/train_step.py [--batch-size 16] [--peer-python .venv-peers/bin/python]

Both run forward, backward, gradient clipping and AdamW on random inputs, one after the other, each
in a process of its own. The first step is left out.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time


def our_step(batch_size):
    import jax
    import numpy as np

    from siglip_jax.sharding import training_mesh
    from siglip_jax.train.allocator import keep_freed_memory
    from siglip_jax.train.batch import abstract_batch
    from siglip_jax.train.config import TrainConfig
    from siglip_jax.train.model_choice import model_config
    from siglip_jax.train.plan import Plan
    from siglip_jax.train.state import create_state, place
    from siglip_jax.train.step import jit_step

    keep_freed_memory()  # as `siglip train` does
    config = TrainConfig(steps=100, batch_size=batch_size)
    plan, rng = Plan(config, model_config(config), training_mesh()), np.random.default_rng(0)
    batch = jax.tree.map(lambda x: place(rng.integers(1, 256, x.shape), x), abstract_batch(plan))
    state, jitted = create_state(plan, {}), jit_step(plan)

    def step():
        nonlocal state
        state, _ = jax.block_until_ready(jitted(state, batch))

    return step


def open_clip_step(batch_size):
    import open_clip
    import torch
    from open_clip.loss import SigLipLoss

    model, loss = open_clip.create_model("ViT-B-16-SigLIP").train(), SigLipLoss()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    images, tokens = torch.randn(batch_size, 3, 224, 224), torch.randint(256, (batch_size, 64))

    def step():
        optimizer.zero_grad()
        loss(*model(images, tokens)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


STEPS = {"siglip_jax": our_step, "open_clip": open_clip_step}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    parser.add_argument("--library", choices=STEPS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.library:
        step, ends = STEPS[args.library](args.batch_size), []
        for _ in range(args.repeats + 1):
            step()
            ends.append(time.perf_counter())
        print(json.dumps([end - start for start, end in itertools.pairwise(ends)]))
        return
    print("| Library | Seconds a step, median (range) | Pairs a second |\n|---|---|---|")
    for library, python in zip(STEPS, (sys.executable, args.peer_python), strict=True):
        command = [python, __file__, *sys.argv[1:], "--library", library]
        seconds = json.loads(subprocess.check_output(command).splitlines()[-1])
        middle, spread = statistics.median(seconds), f"{min(seconds):.2f}–{max(seconds):.2f}"
        print(
            f"| {library} | {middle:.2f} ({spread}) | {args.batch_size / middle:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
