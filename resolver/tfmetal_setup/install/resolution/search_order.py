"""Give a solver its places: those of a request, then those in the user's settings for pip and for uv."""

from collections.abc import Iterable
from dataclasses import replace

from tfmetal_setup.install import mirror
from tfmetal_setup.install.resolution import sources, uv_settings
from tfmetal_setup.install.resolution.solver import ORIGIN, Solver
from tfmetal_setup.util import addresses

_ON_ANY_MIRROR = "numpy"
_IMPATIENT = {"UV_HTTP_RETRIES": "0", "UV_HTTP_CONNECT_TIMEOUT": "3"}


def with_sources(solver: Solver, requested: Iterable[str] = ()) -> Solver:
    return putting_first(_with_settings(solver), requested)


def putting_first(solver: Solver, first: Iterable[str]) -> Solver:
    """The public index still comes last, wherever it was listed."""
    given = tuple(dict.fromkeys([*first, *solver.sources]))
    main = sources.main_index(solver.configured)
    if not main or "--no-index" in given:
        return replace(solver, sources=("--no-index", *given))
    if solver.uvs_extra_indexes:  # they would come before a file's --index-url
        given = tuple(map(sources.as_extra, given))
    return replace(solver, sources=sources.with_public_last(given, main))


def _with_settings(plain: Solver) -> Solver:
    # With nothing to resolve, uv only prints its settings. They have the passwords that annotations lack.
    configured = uv_settings.places_in(plain.compile([], ["--emit-index-url", "--emit-find-links"]))
    solver = replace(plain, configured=configured, sources=tuple(mirror.extra_sources()))
    main = sources.main_index(configured)
    folders = list(filter(sources.is_folder, configured))
    proxies = tuple(each for each in solver.uvs_extra_indexes if _answers(plain, sources.address_of(each)))
    if not main or not (folders or proxies):
        return solver
    if _answers(plain, main):  # only then can a private package be told from a copy
        return replace(solver, sources=(*solver.sources, *folders), proxies=proxies)
    if not proxies:
        return solver

    # Behind a firewall, the proxy does the work of the main index.
    as_main = f"--index-url {sources.address_of(proxies[0])}"
    others = [each for each in configured if sources.is_extra(each) and each != proxies[0]]
    return replace(solver, configured=(as_main, *others), acting_main=as_main)


def _answers(plain: Solver, index: str) -> bool:
    """Whether it can be reached, and has public packages."""
    asking = replace(plain, variables={"UV_INDEX": index, **_IMPATIENT})
    done = asking.attempt([_ON_ANY_MIRROR], "--no-deps", "--no-annotate", "--emit-index-annotation")
    return any(addresses.is_same(index, origin) for _, origin in ORIGIN.findall(done.stdout))
