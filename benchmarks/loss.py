"""The losses' speed and memory against dense JAX and the matrix-product floor.

    python benchmarks/loss.py [--sizes 256 16384 65536] [--dtype bfloat16]

It needs only JAX and `siglip_jax.losses`. On a CPU, it exits with 1 if a target is missed.
"""

import argparse
import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from siglip_jax.losses import calibrate_bias, sigmoid_loss, softmax_loss

WIDTH = 768
LARGEST_DENSE = 16_384
MIB = 2**20


def cosines(image, text):
    image, text = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (image, text))
    return jnp.matmul(image, text.T, precision="highest", preferred_element_type=jnp.float32)


def plain_sigmoid(image, text, scale, bias):
    signs = 2 * jnp.eye(len(image)) - 1
    return -jax.nn.log_sigmoid(signs * (scale * cosines(image, text) + bias)).sum() / len(image)


def plain_softmax(image, text, scale, _):
    logits = scale * cosines(image, text)
    partitions = jax.nn.logsumexp(logits, 0) + jax.nn.logsumexp(logits, 1)
    return (partitions / 2 - jnp.diag(logits)).mean()


def with_gradients(loss):
    return jax.value_and_grad(loss, (0, 1, 2, 3))


CASES = {
    "sigmoid_loss": with_gradients(sigmoid_loss),
    "dense sigmoid": with_gradients(plain_sigmoid),
    "softmax_loss": with_gradients(lambda x, y, t, _: softmax_loss(x, y, t)),
    "dense softmax": with_gradients(plain_softmax),
    "sigmoid_loss, value only": sigmoid_loss,
    "calibrate_bias": lambda x, y, t, _: calibrate_bias(x, y, t),
}


def random_matrix(rows, columns, dtype, seed=0):
    return jax.random.normal(jax.random.key(seed), (rows, columns), dtype)


def times_in_turn(calls, rounds):
    """Seconds [rounds, calls]. Taking turns spreads the machine's slow moments over all calls."""

    def once(call):
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    return np.array([[once(call) for call in calls] for _ in range(rounds)])


def best_product_rate(dtype):
    """FLOP/s of a bare product, the best over several shapes and both layouts."""
    sides = (1024, 2048, 4096) if jax.default_backend() == "cpu" else (4096, 8192, 16384)
    shapes = [(n, k, m) for n in sides for k, m in ((WIDTH, n), (n, WIDTH), (n, n))]
    rates = []
    for n, k, m in shapes:
        left, right = random_matrix(n, k, dtype), random_matrix(k, m, dtype)
        for subscripts, second in (("nk,km->nm", right), ("nk,mk->nm", right.T)):
            product = jax.jit(functools.partial(jnp.einsum, subscripts, precision="highest"))
            times = times_in_turn([functools.partial(product, left, second)], 5)
            rates.append(2 * n * k * m / times.min())
    return max(rates)


def measure(n, dtype, rate):
    """Prints a row for each case, and returns its best time and its working memory."""
    arguments = (
        *(random_matrix(n, WIDTH, dtype, seed) for seed in (1, 2)),
        *jnp.array([10.0, -10.0]),
    )
    names = list(CASES) if n <= LARGEST_DENSE else ["sigmoid_loss"]
    programs = [jax.jit(CASES[name]).lower(*arguments).compile() for name in names]
    rounds = 300 if n <= 1024 else 3 if n <= LARGEST_DENSE else 1
    times = times_in_turn([functools.partial(p, *arguments) for p in programs], rounds)
    results = {}
    for name, program, seconds in zip(names, programs, times.T, strict=True):
        memory = program.memory_analysis().temp_size_in_bytes / MIB
        results[name] = seconds.min(), memory
        floors = seconds.min() * rate / (6 * n * n * WIDTH)
        print(
            f"| {n:,} | {name} | {1e3 * seconds.min():,.2f} | {1e3 * np.median(seconds):,.2f} "
            f"| {floors:.2f} | {memory:,.1f} |",
            flush=True,
        )
    return results


def ring_memory(devices, dtype, rows=4096):
    """Working MiB on each device, as compiled."""
    mesh = Mesh(jax.devices()[:devices], ("data",))
    side = jax.ShapeDtypeStruct(
        (rows * devices, WIDTH), dtype, sharding=NamedSharding(mesh, P("data"))
    )
    loss = jax.jit(with_gradients(functools.partial(sigmoid_loss, mesh=mesh)))
    return loss.lower(side, side, 10.0, -10.0).compile().memory_analysis().temp_size_in_bytes / MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 3000, 16_384, 65_536])
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    rate = best_product_rate(args.dtype)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {args.dtype}, d = {WIDTH}")
    print(f"Best bare product: {rate / 1e9:,.0f} GFLOP/s\n")
    print(
        "| N | call | best ms | median ms | × three products | working MiB |\n" + "|---" * 6 + "|"
    )
    results = {n: measure(n, args.dtype, rate) for n in args.sizes}
    rings = {d: ring_memory(d, args.dtype) for d in (2, 4, 8) if d <= jax.device_count()}
    print(
        "\nRing, 4,096 rows a device:", ", ".join(f"{m:.1f} MiB on {d}" for d, m in rings.items())
    )
    if jax.default_backend() != "cpu" or args.dtype != "float32":
        return 0

    targets = {"ring memory, most / least": (max(rings.values()) / min(rings.values()), 1.25)}
    if small := results.get(256):
        targets["N = 256, time / dense"] = small["sigmoid_loss"][0] / small["dense sigmoid"][0], 1
    if large := results.get(16_384):
        (seconds, memory), dense = large["sigmoid_loss"], large["dense sigmoid"]
        targets["N = 16,384, time / floor"] = seconds * rate / (6 * 16_384**2 * WIDTH), 1.15
        targets["N = 16,384, time / dense"] = seconds / dense[0], 1 / 1.3
        targets["N = 16,384, memory / dense"] = memory / dense[1], 1 / 40
    for name, (value, limit) in targets.items():
        print(
            f"{'met   ' if value <= limit else 'MISSED'} {name}: {value:.3f} (at most {limit:.3f})"
        )
    return int(any(value > limit for value, limit in targets.values()))


if __name__ == "__main__":
    sys.exit(main())
