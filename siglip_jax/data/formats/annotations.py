"""COCO's caption files and Karpathy's split files."""

import collections
import os
from typing import Any

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.json_cells import as_table
from siglip_jax.data.formats.picture_folders import find_picture_folder, whereabouts
from siglip_jax.data.formats.split_names import choose_split
from siglip_jax.data.formats.tables import Table
from siglip_jax.errors import UserError


def open_annotations(path: str, content: Any, split: str | None, options: SourceOptions) -> Table:
    """A record for each picture."""
    splits: dict[str, list[Any]] = {}
    try:
        if "annotations" in content:
            layout, files, captions = "COCO captions", *_coco(content)
            test_split = None
        else:
            layout = "Karpathy's splits"
            for image in content["images"]:
                splits.setdefault(image["split"].replace("restval", "train"), []).append(image)
            split, test_split = choose_split(path, split, list(splits))
            files, captions = _karpathy(splits[split], split)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is neither a COCO caption file, a Karpathy split file nor a list of rows "
            f"({fault})"
        ) from None
    table = as_table(path, image=files, text=captions)
    folder = find_picture_folder(path, table[0], options)
    source = Table(path, options, [table], folder)
    source.layout = layout + whereabouts(folder, path)
    source.split, source.splits, source.test_split = split, tuple(splits), test_split
    return source


def _coco(content: Any) -> tuple[list[str], list[list[str]]]:
    captions = collections.defaultdict(list)
    for annotation in content["annotations"]:
        captions[annotation["image_id"]].append(annotation["caption"])
    images = content["images"]
    return [image["file_name"] for image in images], [captions[image["id"]] for image in images]


def _karpathy(images: list[Any], split: str) -> tuple[list[str], list[list[str]]]:
    # Published scores use five captions a picture; a few of COCO's have six or seven.
    limit = None if split == "train" else 5
    files = [os.path.join(image.get("filepath", ""), image["filename"]) for image in images]
    captions = [[one["raw"] for one in image["sentences"][:limit]] for image in images]
    return files, captions
