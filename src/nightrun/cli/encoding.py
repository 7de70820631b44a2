"""The --encoding option of the commands that read text."""

from typing import Annotated

import typer


def _checked(name: str | None) -> str | None:
    from nightrun.config.data import checked_encoding

    try:
        return None if name is None else checked_encoding(name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", callback=_checked, help="Of text files, such as cp1252 or utf-16. Default: UTF-8."),
]
