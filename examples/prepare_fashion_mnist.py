"""Turn Debian's `dataset-fashion-mnist` package into a TFDS dataset, without TensorFlow.

python examples/prepare_fashion_mnist.py
siglip data datasets/fashion_mnist:test
"""

import argparse
import gzip
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

CLASSES = "t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot"


def examples(folder: Path, prefix: str) -> Iterator[tuple[int, dict]]:
    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    pictures, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    for index, (pixels, label) in enumerate(zip(pictures, labels, strict=True)):
        encoded = io.BytesIO()  # TFDS needs TensorFlow to encode an array
        Image.fromarray(pixels).save(encoded, "PNG")
        yield index, {"image": encoded.getvalue(), "label": int(label)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("datasets"), help="the TFDS data folder")
    args = parser.parse_args()
    if not args.source.is_dir():
        parser.error(f"{args.source} is missing: apt-get install dataset-fashion-mnist")

    class FashionMnist(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> tfds.core.DatasetInfo:
            features = {
                "image": tfds.features.Image(shape=(28, 28, 1)),
                "label": tfds.features.ClassLabel(names=CLASSES.split(", ")),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                description="Fashion-MNIST, by Zalando Research (MIT licence).",
                features=tfds.features.FeaturesDict(features),
                disable_shuffling=True,
            )

        def _split_generators(self, _: object) -> dict:
            return {"train": examples(args.source, "train"), "test": examples(args.source, "t10k")}

        def _generate_examples(self) -> None:
            """Required by TFDS; the splits above are generators already."""

    tfds.disable_progress_bar()
    # TFDS would otherwise look for a dataset of this name in Google's bucket.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    builder = FashionMnist(data_dir=args.out, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    print(f"Prepared {args.out / builder.name}")


if __name__ == "__main__":
    main()
