"""Fill in a template, named by its path within the package."""

from typing import Any

import jinja2
from etils import epath

from siglip_jax.checkpoints.files import replace_file
from siglip_jax.pages import charts

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("siglip_jax", ""), autoescape=True, trim_blocks=True
)


def write_page(path: epath.PathLike, template: str, **values: Any) -> None:
    """Whole or not at all. Text in `values` stays text."""
    page = _TEMPLATES.get_template(template).render(frame=charts, **values)
    replace_file(epath.Path(path), page.encode(errors="replace"))
