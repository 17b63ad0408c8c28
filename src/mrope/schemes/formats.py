"""Versioned JSON documents, and the steps that bring an old one up to date."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from mrope.spec import Spec

Document = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """`migrations[n]` makes a document of version n + 1 from one of version n, which it must leave as it is.

    A migration writes out the values that older files imply. It never uses a class's defaults, which can
    change, and it stays as it is once it is released.
    """

    name: str
    version: int
    migrations: Mapping[int, Callable[[Document], Document]]

    def stamp(self, body: Mapping[str, Any]) -> Document:
        return {"format": self.name, "version": self.version, **body}

    def upgrade(self, document: object) -> Document:
        """The document in the current version, without its format and version."""
        if not isinstance(document, Mapping) or document.get("format") != self.name:
            raise ValueError(
                f"the data must be a mapping with the format {self.name!r}; got {document!r:.80}"
            )
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f"the version must be a positive integer; got {version!r:.20}")
        if version > self.version:
            raise ValueError(
                f"the data is of version {version} and this mrope reads up to {self.version}; upgrade mrope"
            )
        body = {key: value for key, value in document.items() if key not in ("format", "version")}
        for step in range(version, self.version):
            try:
                body = self.migrations[step](body)
            except (KeyError, TypeError) as error:
                raise ValueError(f"the data is damaged ({type(error).__name__}: {error!s:.100})") from error
        return body


def json_fields(value: Any) -> Document:
    """A dataclass as a JSON object, for the `default` of `json.dumps`."""
    if isinstance(value, Spec):
        return value.to_dict()
    return {each.name: getattr(value, each.name) for each in fields(value)}
