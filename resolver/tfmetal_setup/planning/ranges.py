"""Questions about ranges of versions."""

from packaging.specifiers import Specifier, SpecifierSet
from packaging.version import Version


def named_version(specifier: Specifier) -> Version:
    """The 1.2 of `>=1.2` or `==1.2.*`."""
    return Version(specifier.version.removesuffix(".*"))


def pinned_version(allowed: SpecifierSet) -> Version | None:
    """The release that a pin names: `==1.2.3`, `==1.2.*` or `~=1.2.3`. None for any wider range."""
    for specifier in allowed:
        version = named_version(specifier)
        if specifier.operator == "~=":
            is_pin = len(version.release) >= 3
        elif specifier.version.endswith(".*"):
            is_pin = specifier.operator == "==" and len(version.release) >= 2
        else:
            is_pin = specifier.operator in ("==", "===")
        if is_pin:
            return version
    return None


def overlap(first: SpecifierSet, second: SpecifierSet) -> bool:
    """Whether some version could be in both ranges."""
    return not _plain(first).is_disjoint(_plain(second))


def is_within(inner: SpecifierSet, outer: SpecifierSet) -> bool:
    """Whether the first range has nothing that the second lacks."""
    return _plain(inner).is_subset(_plain(outer))


def _plain(allowed: SpecifierSet) -> SpecifierSet:
    """packaging compares no ranges with `===`, and ranges only if they agree on pre-releases."""
    return SpecifierSet(str(allowed).replace("===", "=="), prereleases=True)
