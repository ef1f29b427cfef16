"""Silencing what the decoders say about a file, in the thread that decodes it and in no other.

`warnings.catch_warnings` cannot: it swaps the filters of the whole process, and threads that
overlap leave the wrong ones behind. Instead there is one filter, which matches only in here.
"""

import contextlib
import contextvars
import logging
import threading
import warnings
from collections.abc import Iterator

is_decoding = contextvars.ContextVar("decoding", default=False)
_reordering = threading.Lock()


class _MatchesWhileDecoding(type):
    def __subclasscheck__(cls, category: type) -> bool:
        about_the_file = issubclass(category, UserWarning | RuntimeWarning)
        return category is cls or (about_the_file and is_decoding.get())


class DecoderWarning(Warning, metaclass=_MatchesWhileDecoding):
    """To a warnings filter, this is the base class of whatever is raised within `quietly`."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    if not _filter_is_first():  # The program may have added filters, or reset them.
        with _reordering:
            if not _filter_is_first():
                warnings.simplefilter("ignore", DecoderWarning)
    token = is_decoding.set(True)
    try:
        yield
    finally:
        is_decoding.reset(token)


def _filter_is_first() -> bool:
    return any(category is DecoderWarning for _, _, category, _, _ in warnings.filters[:1])


for _name in ("PIL.TiffImagePlugin", "tifffile"):  # These log their complaints.
    logging.getLogger(_name).addFilter(lambda record: not is_decoding.get())
