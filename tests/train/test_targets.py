"""The programs that GPUs and TPUs would run, traced on a machine that has neither."""

import dataclasses
import functools
import importlib.util
import os
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from siglip_jax.cli.dry_run import verdict
from siglip_jax.hardware import CHIPS, GIB
from siglip_jax.losses import sigmoid_loss
from siglip_jax.models.presets import PRESETS
from siglip_jax.shipped import CONFIGS, names_in
from siglip_jax.target import Target
from siglip_jax.train.config.schema import ModelChoice
from siglip_jax.train.config_file import load_config
from siglip_jax.train.feed.batch import abstract_batch
from siglip_jax.train.networks.choice import model_config
from siglip_jax.train.sizing.dry_run import dry_run, lower_step, plan_for
from tests.evaluation.fixtures import siglip
from tests.train import small

on_both = pytest.mark.parametrize("chip", ["h100", "v6e"])
target_of = functools.cache(Target)


def lowered(config, model, target):
    plan = plan_for(config, model, target)
    return plan, lower_step(plan, abstract_batch(plan, model), target).as_text()


def fused_calls(program):
    """For cuDNN's forward and backward calls: a device's examples, the length, and if masked."""
    calls = {"": set(), "Backward": set()}
    for line in program.splitlines():
        if call := re.search(r"__cudnn\$fmhaSoftmax(\w*).*\} : \(tensor<(\d+)x(\d+)x", line):
            calls[call[1]].add((int(call[2]), int(call[3]), "PADDING" in line))
    return calls[""], calls["Backward"]


def check_program(plan, program, image_length):
    """`image_length` is None if the image tower has no attention to run."""
    config, model = plan.config, plan.network.config
    assert f"num_partitions = {plan.mesh.size}" in program
    rows, width = config.batch_size // plan.mesh.size, model.width
    passed = set(re.findall(r"collective_permute.* -> tensor<(\w+)>", program))
    assert f"{rows}x{width}xbf16" in passed  # the texts, on their way round the ring
    # Their gradient follows: in rows for cuBLAS, or else as a stack of transposed tiles.
    assert (f"{rows}x{width}xf32" in passed) == plan.chip.is_gpu
    assert (f"1x{width}x{rows}xf32" in passed) != plan.chip.is_gpu

    def call(length, masked=False):
        piece = rows // plan.micro_batches(config.batch_size)
        return piece, length + length % 2, masked or length % 2 == 1

    is_bert = model.text.kind == "bert"  # Otherwise the last layer has only one query.
    texts = {call(model.text.length, is_bert)} if is_bert or model.text.depth > 1 else set()
    images = {call(image_length)} if image_length else set()
    expected = texts | images, texts if config.lock_image else texts | images
    assert fused_calls(program) == (expected if plan.chip.is_gpu else (set(), set()))


@on_both
@pytest.mark.parametrize("name", names_in(CONFIGS))
def test_every_shipped_config(name, chip):
    """Presets have the sizes of the checkpoints that configs name, which are not downloaded."""
    config = load_config(name, {"init": "a model"} if name.startswith("finetune") else {})
    choice = dataclasses.replace(config.model, tokenizer=None)
    if choice.image_tower:
        choice = ModelChoice("ResNet-50+BERT")
    config = dataclasses.replace(config, model=choice)
    model = model_config(config, PRESETS["B/16"] if config.init else None)
    plan, program = lowered(config, model, target_of(chip, 64 if config.batch_size > 1024 else 8))
    has_attention = model.image.kind != "resnet" and not plan.cached_images
    check_program(plan, program, model.image.length if has_attention else None)


@on_both
@pytest.mark.parametrize(
    ("preset", "size", "patch_drop", "image_length", "text_length"),
    [
        ("So400m/14", 384, 0.0, 729, 63),
        ("B/16", 224, 0.75, 49, 64),
        ("ViT+BERT", 224, 0.0, 197, 33),
        ("ViT+BERT", 240, 0.0, 226, 32),
    ],
)
def test_every_transformer_at_odd_and_even_lengths(
    chip, preset, size, patch_drop, image_length, text_length
):
    sizes = {"model.preset": preset, "model.image.size": size, "model.text.length": text_length}
    config = load_config("siglip_b16", sizes | {"patch_drop": patch_drop, "compute.fsdp": 8})
    check_program(*lowered(config, model_config(config), target_of(chip, 64)), image_length)


@pytest.mark.parametrize(
    ("chip", "backend", "tile"),
    [
        (None, "xla", "1024x1024xf32"),
        ("v4", "xla", "8192x4096xf32"),
        ("a100", "xla", "8192x4096xf32"),
        ("h200", "hopper", "16384x4096xbf16"),
    ],
)
def test_the_losses_tiles_suit_the_chip(chip, backend, tile):
    rows, chip = jax.ShapeDtypeStruct((32_768, 64), jnp.bfloat16), CHIPS.get(chip)
    gradient = jax.grad(lambda x, y: sigmoid_loss(x, y, 1.0, 0.0, backend=backend, chip=chip))
    platforms = chip and (chip.platform,)
    assert tile in jax.jit(gradient).trace(rows, rows).lower(lowering_platforms=platforms).as_text()


def dry(target, changes=None, status=0):
    flags = small.flags({"data.source": "missing.csv"} | (changes or {}))
    return siglip("train", "quickstart", "--dry_run", "--target", target, *flags, status=status)


def row(name, printed):
    return re.search(rf"^ *{name}  +(.*)", printed, re.MULTILINE)[1]


def test_a_target_is_traced_without_joining_its_cluster(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", None)
    printed = dry("h100:16", {"cluster.auto": True}).out
    assert row("devices", printed) == "16 (NVIDIA H100 80GB HBM3; data 16 × fsdp 1)"
    assert row("attention", printed) == "cudnn, bfloat16"
    if target_of("h100", 16).can_compile:
        assert row("fits", printed).startswith("yes")
        assert row("collective-permute bf16", printed)
    else:
        assert row("fits", printed) == "not known"
        assert "siglip-jax[cuda]" in row("only traced", printed)
    assert row("attention", dry("a100:2", {"compute.attention": "plain"}).out) == "plain, bfloat16"


@pytest.mark.skipif(importlib.util.find_spec("libtpu"), reason="it would compile")
def test_libtpu_is_told_to_leave_the_metadata_server_alone(monkeypatch):
    def describe(*arguments, original=topologies.get_topology_desc, **options):
        assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
        return original(*arguments, **options)

    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    monkeypatch.setattr(topologies, "get_topology_desc", describe)
    assert "siglip-jax[tpu]" in row("only traced", dry("v5e:4").out)


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("h100", {}, "write CHIP:COUNT"),
        ("b200:8", {}, "h100, h200, v4"),
        ("h100:-8", {}, "write CHIP:COUNT"),
        ("h100:0", {}, "whole hosts of 8"),
        ("h100:12", {}, "whole hosts of 8"),
        ("v6e:512", {}, "from 4 to 256"),
        ("v4:24", {}, "a power of two"),
        ("h100:32", {}, "batch_size 16 does not divide among 32"),
        ("h100:4", {"compute.fsdp": 8}, "does not divide the 4 devices"),
        ("v5p:4", {"compute.attention": "cudnn"}, "needs an NVIDIA GPU"),
        ("a100:4", {"loss.backend": "hopper", "compute.attention": "plain"}, "H100 or H200"),
    ],
)
def test_a_bad_target_gets_one_line(target, changes, message):
    lines = dry(target, changes, status=1).err.splitlines()
    (line,) = [line for line in lines if not line.startswith("Reading ")]
    assert message in line


def test_a_target_is_for_dry_runs(tmp_path):
    arguments = "train", "quickstart", "--workdir", tmp_path, "--target", "h100:8"
    assert "needs --dry_run" in siglip(*arguments, status=1).err


def test_topologies():
    names = "h100:4", "h100:64", "v5e:8", "v6e:256", "v4:4", "v4:32", "v5p:128"
    assert [Target.parse(name).topology for name in names] == [
        *("1x1x4", "8x1x8", "v5e:2x4", "v6e:16x16", "v4:2x2x1", "v4:2x4x4", "v5:4x4x8")
    ]


def test_the_verdict_leaves_room_for_the_gpus_own_needs():
    sizes = {"h100": (59, 60, 76), "v5e": (15, 17)}
    answers = [verdict(n * GIB, CHIPS[name])[:3] for name in sizes for n in sizes[name]]
    assert answers == ["yes", "onl", "no:", "yes", "no:"]


def test_evaluation_is_counted_and_holds_no_whole_copy_of_the_model():
    sizes = {"model.text.vocab_size": 100_000, "model.text.width": 64, "compute.fsdp": 8}
    needs = dry_run(small.config(sizes))
    assert 0 < needs.compiled.evaluation_bytes < 4 * needs.parameters / 2
    assert needs.resident_bytes == pytest.approx(3 * 4 * needs.parameters / 8, rel=0.1)  # Adam's
