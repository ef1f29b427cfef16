"""Times the PyTorch losses for loss.py. Runs in the peers' environment.

They are given unit vectors, and so are spared the normalisation that `sigmoid_loss` does.
"""

import functools
import sys

import numpy as np
import timing
import torch
from torch.nn import functional


def dense(image, text, log_scale, bias):
    logits = log_scale.exp() * (image @ text.T).float() + bias
    index = torch.arange(len(image), device=image.device)
    signed = torch.where(index[:, None] == index, logits, -logits)
    return -functional.logsigmoid(signed).sum() / len(image)


def open_clip_loss():
    from open_clip.loss import SigLipLoss

    loss = SigLipLoss()
    return lambda image, text, log_scale, bias: loss(image, text, log_scale.exp(), bias)


def siglip_kernel_loss():
    from siglip_kernel import fused_siglip_loss

    return fused_siglip_loss


PEERS = {
    "open_clip": open_clip_loss,
    "siglip-kernel": siglip_kernel_loss,
    "torch.compile": lambda: torch.compile(dense, dynamic=False),
}


def main(dtype, width, *names):
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    losses = {name: PEERS[name]() for name in names}

    @functools.lru_cache(1)
    def arguments(n):
        rows = np.random.default_rng(0).standard_normal((2, n, int(width)), np.float32)
        rows = functional.normalize(torch.from_numpy(rows), dim=2).to(getattr(torch, dtype))
        leaves = *rows, torch.tensor(10.0).log(), torch.tensor(-10.0)
        return [leaf.to(device, copy=True).requires_grad_() for leaf in leaves]

    def step(name, n):
        loss = losses[name](*arguments(n))
        torch.autograd.grad(loss, arguments(n))
        if gpu:
            torch.cuda.synchronize()
        return loss

    def warm_up(name, n):
        """The loss, and on a GPU the most bytes held beside the inputs."""
        if not gpu:
            with torch.no_grad():
                return losses[name](*arguments(n)).item(), None
        step(name, n)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return step(name, n).item(), torch.cuda.max_memory_allocated() - held

    def seconds(name, n, calls):
        return [timing.seconds_of(step, name, n) for _ in range(calls)]

    requests = {"warm_up": warm_up, "seconds": seconds}
    timing.serve(lambda request, *rest: requests[request](*rest))


if __name__ == "__main__":
    main(*sys.argv[1:])
