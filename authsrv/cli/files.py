"""Reading the files that commands are given."""

from typing import TextIO

import click

TEXT_FILE = click.File(encoding="utf-8-sig")


def read_text(file: TextIO, *, megabytes: int = 1) -> str:
    """Stop at the limit, since a pipe has no size to ask for beforehand."""
    limit = megabytes * 1_000_000
    try:
        text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise click.ClickException(f"{file.name}: save this file as UTF-8") from None
    if len(text) > limit:
        raise click.ClickException(f"{file.name}: cannot read a file larger than {megabytes} MB")
    return text
