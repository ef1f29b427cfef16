"""JSON Lines, and JSON files that hold rows."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.json

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import conversations
from siglip_jax.data.formats.chunks import Chunk, by_role, read_block
from siglip_jax.data.formats.columns import Columns, find_columns, find_split, names_picture
from siglip_jax.data.formats.files import open_text
from siglip_jax.data.formats.json_cells import as_table
from siglip_jax.documents import TooLarge, parse_json
from siglip_jax.errors import UserError

Rows = list[dict[str, Any]]
SAMPLE = 100  # lines that tell the keys


def read_json_lines(path: str, options: SourceOptions) -> Iterator[Chunk]:
    """Arrow parses the blocks whose values have the first ones' types, and Python the others."""
    with open_text(path, options.encoding) as file:
        block, line = read_block(file, path), 1
        if block.lstrip().startswith("["):  # a JSON file under the wrong name
            yield from read_json_rows(path, options)
            return
        rows = _parse_lines(block.split("\n", SAMPLE)[:SAMPLE], path, line)
        try:
            convert = _converter(rows, path, options)
        except UserError:  # perhaps the first rows lack a key
            convert = _converter(rows := _parse_lines(block.split("\n"), path, line), path, options)
        first = convert(rows)
        schema = None if first.layout else _schema(rows, first.columns)
        while block:
            table = _parse_regular(block, schema) if schema else None
            if table is None:
                yield convert(_parse_lines(block.split("\n"), path, line))
            else:
                yield first._replace(table=table.rename_columns(first.table.column_names))
            block, line = read_block(file, path), line + block.count("\n")


def read_json_rows(path: str, options: SourceOptions) -> Iterator[Chunk]:
    if is_annotations(content := read_json(path, options)):
        raise UserError(f"{path} is a COCO or Karpathy file, to be named on its own")
    yield read_rows(content, path, options)


def read_json(path: str, options: SourceOptions) -> Any:
    """The file's value or, if it has one on each line, a list of them."""
    with open_text(path, options.encoding) as file:
        text = file.read()
    if not text.strip():
        raise UserError(f"{path} is empty")
    try:
        return parse_json(text, path)
    except TooLarge:
        raise
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            with contextlib.suppress(UserError):
                return _parse_lines(text.split("\n"), path, 1)
        raise UserError(f"{path} is not JSON: {error}") from None


def is_annotations(content: Any) -> bool:
    """COCO's and Karpathy's files list their pictures apart, as objects."""
    images = content.get("images") if isinstance(content, dict) else None
    if not (isinstance(images, list) and images and isinstance(images[0], dict)):
        return False
    return "annotations" in content or {"split", "sentences"} <= images[0].keys()


def read_rows(content: Any, path: str, options: SourceOptions) -> Chunk:
    """A list of rows, which may be an object's only list; or an object with pictures as keys."""
    if isinstance(content, dict) and any(map(names_picture, content)):
        cells = (v if isinstance(v, dict) else {"caption": v} for v in content.values())
        content = [{"image": name} | row for name, row in zip(content, cells, strict=True)]
    elif isinstance(content, dict):
        lists = [key for key, value in content.items() if value and _are_rows(value)]
        if len(lists) > 1:
            raise UserError(f"{path} has rows in {lists[0]!r} and in {lists[1]!r}: save one apart")
        is_row = any(isinstance(value, str) and names_picture(value) for value in content.values())
        content = content[lists[0]] if lists and not is_row else [content]
    if not _are_rows(content):
        raise UserError(f"{path}: each row must be a JSON object with an image and a caption")
    return _converter(content, path, options)(content)


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _converter(sample: Rows, path: str, options: SourceOptions) -> Callable[[Rows], Chunk]:
    """Captions or labels under a key of their own are preferred to conversations."""
    if not any(sample):
        raise UserError(f"{path} is empty")
    keys = list({key: 0 for row in sample for key in row})
    turns = conversations.find_conversation(sample, keys, options)
    try:
        columns = find_columns(keys, options, path)
    except UserError:
        if not turns or options.label_column:
            raise
        split = find_split(keys)
        columns = Columns("", turns, False, None, None if split is None else keys[split], keys)
    # The first rows may all lack a hard negative.
    columns = columns._replace(negative=columns.negative or options.negative_column)

    def convert(rows: Rows) -> Chunk:
        if columns.text != turns:
            return Chunk(_as_table(rows, columns, path), columns)
        rows, left_out = conversations.pairs_of(rows, columns.text, options, path)
        table = _as_table(rows, columns._replace(image=conversations.PICTURE), path)
        layout = f"conversations in {turns!r}, with the first answer as the caption"
        return Chunk(table, columns, layout, left_out)

    return convert


def _as_table(rows: Rows, columns: Columns, path: str) -> pa.Table:
    return as_table(
        path, **{role: [r.get(k) for r in rows] for role, k in by_role(columns).items()}
    )


def _parse_lines(lines: list[str], path: str, first_line: int) -> Rows:
    rows = []
    for number, line in enumerate(lines, first_line):
        if not line.strip():
            continue
        origin = f"{path}, line {number}"
        try:
            rows.append(parse_json(line.lstrip("\ufeff"), origin))
        except TooLarge:
            raise
        except ValueError as error:
            fault = getattr(error, "msg", error)
            raise UserError(f"{origin} is not a JSON object: {fault}") from None
        if not isinstance(rows[-1], dict):
            raise UserError(f"{origin} is not a JSON object with an image and a caption")
    return rows


def _schema(rows: Rows, columns: Columns) -> pa.Schema:
    """Without one, Arrow would read a caption such as "1984-01-01" as a date."""
    known = {list: pa.list_(pa.string()), int: pa.int64(), float: pa.float64()}

    def kind(key: str) -> pa.DataType:
        value = next((row[key] for row in rows if row.get(key) is not None), "")
        return known.get(type(value), pa.string())

    return pa.schema({k: kind(k) for k in by_role(columns).values()} | {columns.image: pa.string()})


def _parse_regular(block: str, schema: pa.Schema) -> pa.Table | None:
    encoded = block.encode()
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(encoded),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(encoded)),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid:
        return None
    texts = [one if pa.types.is_list(one.type) else one.cast(pa.string()) for one in table.columns]
    return pa.table(texts, table.column_names)
