"""The check that every family makes of a prompt's text."""

from instanter.errors import InputError


def check_unicode(text: str, what: str = "the prompt") -> None:
    """A Python string can hold a lone surrogate, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode: {error}") from None
