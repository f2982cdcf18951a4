"""Validate and escape paths for Spark, and recognize the files that it writes."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path
from urllib.parse import quote

from s2spark.exceptions import InputError

# Matches a URI's scheme and authority (host or bucket).
SCHEME = re.compile(r"[a-zA-Z][\w+.-]+:(//[^/]*|(?=/))")
# Matches Spark's data file names: part-00000 or part-00000-<job>-c000.snappy.parquet.
PART_FILE = (
    r"part-\d{5,}(-[\w-]+[-.]c\d{3,})?"
    r"(\.(csv|tsv|json|txt|xml|parquet|orc|avro|snappy|gz|bz2|xz|zlib|zstd?|zstandard|lz4\w*|lzo|br|deflate))*"
)
_WILDCARD = re.compile(r"[*?\[\]{}]" if os.name == "nt" else r"[*?\[\]{}\\]")


def validate_path(location: str | os.PathLike[str]) -> str:
    """Return the path to pass to Spark. Reject an empty path or a root, which an unset shell variable produces."""
    path = os.fspath(location)
    bare_path = _strip_scheme(path)
    if not bare_path.strip() or not posixpath.normpath(bare_path).strip("/"):
        raise InputError(
            f"The path '{path}' is empty or the root of a file system. Name a directory inside it."
        )
    looks_like_scheme = (
        bare_path == path and ":" in path.partition("/")[0] and not os.path.splitdrive(path)[0]
    )
    return ("./" if looks_like_scheme else "") + path.rstrip("/")


def escape_glob(path: str) -> str:
    """Return `path` with its glob characters escaped for Spark's readers."""
    return _WILDCARD.sub(r"\\\g<0>", path)


def unescape_glob(pattern: str) -> str:
    """Return the path that `escape_glob` escaped as `pattern`."""
    return re.sub(rf"\\({_WILDCARD.pattern})", r"\1", pattern)


def require_loadable(path: str, spark_version: str = "") -> None:
    """Raise if Spark can write `path` but not read it: as a DataFrame or, given `spark_version`, as an MLlib stage."""
    # Hadoop cannot expand a glob that contains a colon. Spark 3 splits every stage path at commas and expands globs.
    forbidden_characters = ":" if _WILDCARD.search(path) else ""
    if spark_version.startswith("3."):
        forbidden_characters = ":,"
    for character in forbidden_characters:
        if character in os.path.splitdrive(_strip_scheme(path))[1]:
            raise InputError(f"Spark cannot load a model from '{path}'. Choose a path without '{character}'.")


def _strip_scheme(path: str) -> str:
    return path[scheme.end() :] if (scheme := SCHEME.match(path)) else path


def to_local_path(resolved: str) -> Path:
    """Return the `Path` of `resolved`, which is a local path or a file URI."""
    if scheme := SCHEME.match(resolved):
        from urllib.request import url2pathname  # deferred: slow import

        # `quote` preserves literal %, # and ? characters.
        return Path(url2pathname(quote(resolved[scheme.end() :], safe="/:")))
    return Path(resolved)
