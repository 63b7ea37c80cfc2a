"""Paths and URIs of storage."""

import posixpath
import re
from urllib.parse import unquote


def local_path(uri: str) -> str | None:
    """The path that a URI names on this machine, if it does."""
    path = re.sub(r"^file:(//)?", "", uri)
    return path if path.startswith("/") else None


def decoded(uri: str) -> str:
    """A file URI as Hadoop, Iceberg and `local_path` read it: they decode no escapes.

    It becomes a plain path if it has a character that a second reading would take for syntax.
    """
    uri = re.sub("^file://localhost/", "file:///", uri)
    if not (uri.startswith("file:") and (path := local_path(uri))):
        return uri
    plain = unquote(path, errors="strict")
    if plain != path and re.search("[%#?]", plain):
        return plain
    return uri.removesuffix(path) + plain


def folder(uri: str | None) -> str | None:
    """One spelling of a location, with a closing slash. None for a catalog's mere name of one."""
    if uri and (path := local_path(uri)):
        return "/" + f"{posixpath.normpath(path)}/".lstrip("/")
    return re.sub("^s3[an]:", "s3:", uri.rstrip("/") + "/") if uri and "://" in uri else None
