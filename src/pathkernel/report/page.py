"""Templates in, one file out."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from pathkernel.report.images import data_url
from pathkernel.report.words import number, signed

Destination = str | os.PathLike[str]

RIGHT_TO_LEFT = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
RIGHT_TO_LEFT_RUN = re.compile(rf"[{RIGHT_TO_LEFT}](?:[{RIGHT_TO_LEFT}\d \u200c\u200d_-]*[{RIGHT_TO_LEFT}])?")
DIRECTION_MARKS = re.compile("[\u202a-\u202e\u2066-\u2069]")


def prose(text: Any) -> Markup:
    """A sentence as HTML, in which words that run from right to left do not reorder what stands around them.

    >>> str(prose("<שלום עולם> 12"))
    '&lt;<bdi>שלום עולם</bdi>&gt; 12'
    """
    escaped = str(escape(DIRECTION_MARKS.sub("", str(text))))
    return Markup(RIGHT_TO_LEFT_RUN.sub(r"<bdi>\g<0></bdi>", escaped))


@cache
def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pathkernel.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=number, signed=signed, data_url=data_url, prose=prose)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False, "allow_nan": False}
    return templates


def static(*names: str) -> Markup:
    return Markup("\n".join((files("pathkernel.report") / "static" / name).read_text("utf-8") for name in names))


def write_page(path: Destination, name: str, *, scripts: Sequence[str], **context: Any) -> Path:
    """Renders the template and style sheet called ``name``, and the ``scripts``, into one file at ``path``."""
    script = static("base.js", *scripts)
    # The page's security policy lets this script run and no other, and allows no request at all.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment().get_template(f"{name}.html")
    html = template.render(style=static("base.css", f"{name}.css"), script=script, digest=digest, **context)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(html.encode(errors="replace"))
    return path
