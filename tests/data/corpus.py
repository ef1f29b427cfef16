"""The same pairs, written in every format."""

import csv
import io
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from PIL import Image

from siglip_jax.data.batches import ordered_batches
from siglip_jax.data.config import DataConfig
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.pipeline import training_batches
from siglip_jax.data.sources import open_source, open_splits
from siglip_jax.data.tokenizer import train_tokenizer

SPEC = ImageSpec(8)
TOKENIZER = train_tokenizer(["picture number 0 1 2 3 4 5 6 7 8 9"], 300, 16)
AWKWARD = ["NA", "null", "007", "1984-01-01", 'a, "b"; c', "two\nlines", '12" vinyl', "=1+1", "猫"]


def encode(picture, kind="PNG", **options):
    encoded = io.BytesIO()
    picture.save(encoded, kind, **options)
    return encoded.getvalue()


def picture(number):
    """Its colour spells its number, which thus survives any crop."""
    return encode(Image.new("RGB", (12, 10), (number % 256, number // 256, 200)))


def numbers(pixels):
    return (pixels[:, 0, 0, 0] + 256 * pixels[:, 0, 0, 1].astype(int)).tolist()


def make_pairs(count, corrupt=()):
    return [
        (picture(n)[:45] if n in corrupt else picture(n), f"picture number {n}")
        for n in range(count)
    ]


def read_pairs(spec, **options):
    batches = ordered_batches(open_source(str(spec), DataConfig(**options)), SPEC, 7)
    return [(r.read(), text) for batch in batches for r in batch.records for text in r.texts]


def train(spec, steps, batch_size=4, *, seed=0, host=0, hosts=1, positions=None, **options):
    decode = options.pop("decode", True)
    config = DataConfig(source=str(spec), **options)
    batches = training_batches(
        open_splits(config)[0],
        config,
        SPEC,
        TOKENIZER,
        batch_size=batch_size,
        seed=seed,
        host=host,
        hosts=hosts,
        positions=positions,
        decode=decode,
    )
    try:
        return [next(batches) for _ in range(steps)]
    finally:
        batches.close()


def seen(batches):
    return [n for batch in batches for n in numbers(batch.pixels[batch.valid])]


def save_pictures(folder, pairs):
    rows = [(f"images/{n:04}.png", text) for n, (_, text) in enumerate(pairs)]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for (path, _), (image, _) in zip(rows, pairs, strict=True):
        (folder / path).write_bytes(image)
    return rows


def write_files(folder, files):
    """Names of pictures, which are numbered in that order, or `(name, content)`."""
    for number, file in enumerate(files):
        name, content = (file, picture(number)) if isinstance(file, str) else file
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder)


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), path)
    return str(path)


def opened(spec, **options):
    """With the bare class name as a caption."""
    return open_source(str(spec), DataConfig(**{"templates": ("{}",)} | options))


def texts_of(source):
    return [text for record in source.records() for text in record.texts]


def write_csv(folder, pairs, name="pairs.csv", delimiter=",", header=("image", "caption")):
    rows = save_pictures(folder, pairs)
    with open(folder / name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return folder / name


def write_tsv(folder, pairs):
    return write_csv(folder, pairs, "pairs.tsv", "\t", ("filepath", "title"))


def write_jsonl(folder, pairs, name="pairs.jsonl"):
    rows = [{"file_name": path, "text": text} for path, text in save_pictures(folder, pairs)]
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def write_metadata(folder, pairs):
    return write_jsonl(folder, pairs, "metadata.jsonl").parent


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_json_list(folder, pairs):
    rows = [{"image": path, "caption": [text]} for path, text in save_pictures(folder, pairs)]
    return write_json(folder / "pairs.json", rows)


def write_coco(folder, pairs):
    rows = list(enumerate(save_pictures(folder, pairs)))
    (folder / "images").rename(folder / "val2017")
    content = {
        "images": [{"id": -n, "file_name": path[7:]} for n, (path, _) in rows],
        "annotations": [{"image_id": -n, "caption": text} for n, (_, text) in reversed(rows)],
    }
    return write_json(folder / "annotations/captions_val2017.json", content)


def write_karpathy(folder, pairs):
    images = [
        {"filepath": "images", "filename": path[7:], "split": "test", "sentences": [{"raw": text}]}
        for path, text in save_pictures(folder, pairs)
    ]
    other = {"filename": "other.png", "split": "train", "sentences": [{"raw": "other"}]}
    return f"{write_json(folder / 'dataset_coco.json', {'images': [other, *images]})}:test"


def write_sidecars(folder, pairs):
    for path, text in save_pictures(folder, pairs):
        (folder / path).with_suffix(".txt").write_text(text + "\n", encoding="utf-8")
    return folder


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def write_scene_shards(folder, shards, samples):
    """Tars of the built-in scenes, named 0.tar and so on."""
    for shard in range(shards):
        members = [
            (f"{record.index}.{kind}", content)
            for record in open_source("scenes").take(range(samples * shard, samples * (shard + 1)))
            for kind, content in (("bmp", record.read()), ("txt", record.texts[0].encode()))
        ]
        write_tar(folder / f"{shard}.tar", members)
    return folder


def thirds(items):
    return [[items[n] for n in part] for part in np.array_split(range(len(items)), 3)]


def write_tars(folder, pairs):
    for shard, part in enumerate(thirds(list(enumerate(pairs)))):
        members = [
            (f"{n:09}.{kind}", content)
            for n, (image, text) in part
            for kind, content in (("png", image), ("json", b"{}"), ("txt", text.encode()))
        ]
        write_tar(folder / f"{shard:05}.tar", members)
    return folder / "{00000..00002}.tar"


def write_parquet_bytes(folder, pairs):
    for shard, part in enumerate(thirds(pairs)):
        rows = [{"image": {"bytes": image, "path": None}, "text": text} for image, text in part]
        path = folder / f"train-{shard:05}-of-00003.parquet"
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    return folder / "train-*.parquet"


def write_parquet_paths(folder, pairs):
    rows = [
        {"image": {"bytes": None, "path": p}, "text": t} for p, t in save_pictures(folder, pairs)
    ]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), folder / "pairs.parquet")
    return folder / "pairs.parquet"


def prepare_tfds(folder, features, splits):
    import tensorflow_datasets as tfds

    class Pairs(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            both = tfds.features.FeaturesDict({"image": tfds.features.Image(), **features})
            return tfds.core.DatasetInfo(builder=self, features=both, disable_shuffling=True)

        def _split_generators(self, _):
            return {name: enumerate(examples) for name, examples in splits.items()}

        def _generate_examples(self):
            """The splits are generators already."""

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    builder = Pairs(data_dir=folder, file_format="array_record")
    builder.download_and_prepare(download_config=config)
    return folder / "pairs"


def write_array_records(folder, pairs):
    from tensorflow_datasets import features

    captions = features.Sequence({"id": np.int64, "text": features.Text()})  # as in coco_captions
    examples = [{"image": image, "captions": [{"id": 0, "text": text}]} for image, text in pairs]
    return prepare_tfds(folder, {"captions": captions}, {"train": examples})


def write_tfrecords(folder, pairs):
    """TFDS needs TensorFlow to write these, so ArrayRecords are converted, without checksums."""
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    prepared = write_array_records(folder, pairs) / "1.0.0"
    for path in sorted(prepared.glob("*.array_record-*")):
        with ArrayRecordDataSource(path) as records:
            framed = [struct.pack(f"<Q4x{len(one)}s4x", len(one), one) for one in records]
        path.with_name(path.name.replace("array_record", "tfrecord")).write_bytes(b"".join(framed))
        path.unlink()
    info = prepared / "dataset_info.json"
    info.write_text(info.read_text().replace('"array_record"', '"tfrecord"'))
    return prepared


STREAMS = [write_tars, write_parquet_bytes, write_tfrecords]
WRITERS = [
    write_csv,
    write_tsv,
    write_jsonl,
    write_json_list,
    write_metadata,
    write_coco,
    write_karpathy,
    write_sidecars,
    write_parquet_paths,
    write_array_records,
    *STREAMS,
]


def joined(batches):
    fields = ("pixels", "tokens", "image_ids", "text_ids", "valid")
    return [np.concatenate([getattr(batch, name) for batch in batches]).tolist() for name in fields]


def stored(*batches):
    """Their positions, as a checkpoint gives them back."""
    return json.loads(json.dumps([batch.position for batch in batches]))
