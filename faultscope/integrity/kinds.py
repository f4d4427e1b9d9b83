"""The names of all the kinds of finding, by which a user asks to ignore one."""

from collections.abc import Iterable, Iterator

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.integrity.copies import COPY_KINDS
from faultscope.integrity.findings import Finding
from faultscope.integrity.rules.loading import UNKNOWN_KINDS
from faultscope.integrity.rules.values import VALUE_KINDS
from faultscope.layout.container.oddities import ODDITY_KINDS
from faultscope.layout.container.problems import PROBLEM_KINDS


def known_kinds() -> list[str]:
    """Those of the records that have been imported, and those that several records share."""
    shared = {
        *PROBLEM_KINDS,
        *ODDITY_KINDS,
        *UNKNOWN_KINDS.values(),
        *VALUE_KINDS,
        *COPY_KINDS,
        "unreadable_header",
        "unknown_projector",
    }
    return sorted(shared | set(_default_kinds(Finding)))


def _default_kinds(record: type[Finding]) -> Iterator[str]:
    for subclass in record.__subclasses__():
        fields = msgspec.structs.fields(subclass)
        yield from (field.default for field in fields if field.name == "kind" and not field.required)
        yield from _default_kinds(subclass)


def kinds_named(names: Iterable[str]) -> set[str]:
    kinds = {name.lower().replace("-", "_") for name in names}
    if kinds and (unknown := sorted(kinds - set(known_kinds()))):
        raise InputError(
            f"{option('ignore')} takes kinds of finding, and {unknown[0]!r} is none. "
            f"The kinds are {', '.join(known_kinds())}."
        )
    return kinds
