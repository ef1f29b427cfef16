"""A whole training step of B/16 beside open_clip's: forward, backward, clipping and AdamW.

    python benchmarks/train_step.py [--batch-size N] [--remat dots] [--unroll] [--alone]

A CPU runs 16 pairs in fp32. A GPU runs 256 in bf16, against `torch.compile`. Both libraries stay
loaded, each in its own process, and take turns on random inputs. Our side needs only JAX, flax,
optax and chex.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys

import tables
import timing


def our_steps(args):
    """A function that runs some steps, and facts about them."""
    import jax
    import numpy as np

    from siglip_jax.models.presets import PRESETS
    from siglip_jax.train.config.schema import ComputeConfig, TrainConfig
    from siglip_jax.train.feed.batch import abstract_batch
    from siglip_jax.train.optimizer import OptimizerConfig
    from siglip_jax.train.sizing.dry_run import plan_for
    from siglip_jax.train.sizing.throughput import peak_flops, step_flops
    from siglip_jax.train.state import create_state, place
    from siglip_jax.train.step import jit_step

    on_cpu = jax.default_backend() == "cpu"
    config = TrainConfig(
        steps=100,
        batch_size=args.batch_size or (16 if on_cpu else 256),
        optimizer=OptimizerConfig("adamw"),
        compute=ComputeConfig(remat=args.remat, unroll=args.unroll),
    )
    plan, rng = plan_for(config, PRESETS[args.preset], None), np.random.default_rng(0)
    batch = jax.tree.map(
        lambda x: place(rng.integers(1, 256, x.shape), x),
        abstract_batch(plan, PRESETS[args.preset]),
    )
    state, step = create_state(plan, {}), jit_step(plan)

    def run(steps):
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, batch)
        jax.block_until_ready(state)
        floor = step_flops(plan, batch) / peak_flops_once()
        return {"on_cpu": on_cpu, "batch_size": config.batch_size, "floor": floor}

    peak_flops_once = functools.cache(functools.partial(peak_flops, plan))
    return run


def open_clip_steps(args):
    import open_clip
    import torch
    from open_clip.loss import SigLipLoss

    on_gpu = torch.cuda.is_available()
    device, count = "cuda" if on_gpu else "cpu", args.batch_size
    torch.backends.cudnn.benchmark = True
    model, loss = open_clip.create_model("ViT-B-16-SigLIP", device=device).train(), SigLipLoss()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    images = torch.randn(count, 3, 224, 224, device=device)
    tokens = torch.randint(256, (count, 64), device=device)

    @torch.compile(disable=not (on_gpu or args.compile))
    def forward():
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            return loss(*model(images, tokens))

    def run(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            forward().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        return {"on_cpu": not on_gpu}

    return run


LIBRARIES = {"siglip_jax": our_steps, "open_clip": open_clip_steps}


def compare(args):
    command = __file__, *sys.argv[1:], "--serve"
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(timing.worker(sys.executable, *command, "siglip_jax"))]
        facts = workers[0](1)
        size, steps = facts["batch_size"], 1 if facts["on_cpu"] else 10
        if not args.alone:
            peer = timing.worker(args.peer_python, *command, "open_clip", "--batch-size", size)
            workers.append(stack.enter_context(peer))
            if workers[1](1)["on_cpu"] != facts["on_cpu"]:
                sys.exit("only one of JAX and PyTorch sees the accelerator")
        # A virtual machine hands idle memory back to its host, and is slow to get it again.
        # Training is never idle, so each turn starts with an untimed step.
        turns = [functools.partial(ask, n) for ask in workers for n in (1, steps)]
        times = timing.times_in_turn(turns, args.repeats, timing.PAUSE)[1::2]

    title = f"{args.preset}, {size} pairs"
    tables.header(title, "Seconds a step", "Pairs a second", "FLOP utilisation")
    utilisation = 100 * facts["floor"] * steps / statistics.median(times[0])
    for name, seconds, share in zip(LIBRARIES, times, (f"{utilisation:.0f}%", ""), strict=False):
        rate = size * steps / statistics.median(seconds)
        tables.row(name, tables.spread(seconds, 1 / steps), tables.figure(rate), share)
    goals = [] if args.alone else [("Speed-up over open_clip", timing.speed_up(*times), "≥", 1.25)]
    if not facts["on_cpu"]:
        goals.append(("Model FLOP utilisation, %", utilisation, "≥", 45))
    return tables.targets(*goals) if goals else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--remat", default="none")
    parser.add_argument("--unroll", action="store_true")
    parser.add_argument("--alone", action="store_true", help="without open_clip")
    parser.add_argument("--preset", default="B/16", help="another model, with --alone")
    parser.add_argument("--compile", action="store_true", help="torch.compile on a CPU too")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-python", default=timing.PEER_PYTHON)
    parser.add_argument("--serve", choices=LIBRARIES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.preset != "B/16" and not args.alone:
        parser.error("open_clip's side is B/16, so --preset needs --alone")
    if args.serve:
        return timing.serve(LIBRARIES[args.serve](args))
    timing.use_huge_pages()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The peer shares the GPU.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    return compare(args)


if __name__ == "__main__":
    sys.exit(main())
