"""The `parameters` of a repository's config.pbtxt."""

import dataclasses
from typing import Any, Self

from siglip_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Settings:
    max_images: int = 64  # in a request
    max_texts: int = 1024
    max_image_bytes: int = 2**25  # of each
    max_text_bytes: int = 2**12
    cached_texts: int = 10_000  # in each instance
    threads: int = 0  # of each instance; 0 divides the cores among them

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """From Triton's JSON form of config.pbtxt."""
        known = [field.name for field in dataclasses.fields(cls)]
        values = {}
        for name, parameter in config["parameters"].items():
            if name.isupper():  # one of the back end's own
                continue
            value = parameter["string_value"]
            require(name in known, f"config.pbtxt: {name} is not one of {', '.join(known)}")
            require(value.isdecimal(), f"config.pbtxt: {name} is {value!r}, not a whole number")
            values[name] = int(value)
        return cls(**values)
