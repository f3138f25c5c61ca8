"""Turn an error log into causes and fixes, from its text alone."""

import functools
import re
import string
from collections.abc import Collection
from dataclasses import dataclass, replace

from tfmetal_setup.faults import Finding, Pattern, Phrases, catalogue, expand, fill, notebook, rules
from tfmetal_setup.faults.failure import Failure
from tfmetal_setup.faults.names import sought
from tfmetal_setup.faults.transcript import Span, Transcript

# A path counts only after a mark that shows where it starts: half of a wrapped one would be another folder.
_ENVIRONMENT = re.compile(
    r"""(?:File "?|package: ?|[('"])(?P<root>~?/[^"'`():<>*…]{1,400}?)"""
    r"/(?:lib/(?P<lib>python3\.\d+)/site-packages|bin/(?P<bin>python[\d.]*))"
)
# A path that was shortened or ran into other text, or pip's folder for one user's packages.
_NOT_AN_ENVIRONMENT = re.compile(r"\.\.\.|  |/\.local$")
_SYSTEM_PREFIX = re.compile(r"/usr|/usr/local|/opt/homebrew|.*/Python3?\.framework/Versions/[\d.]+")
# conda's base environment, or a system Python, which is named by its interpreter. `add` changes neither.
_SHARED = re.compile(r"(?:/(?:anaconda|miniconda|miniforge|mambaforge)3?(?:/base)?|/bin/python[\d.]*)$")
_A_LINE_OR_TWO = 150  # squeezed characters


@dataclass(frozen=True)
class Match:
    """A finding, with the pattern that gave it."""

    finding: Finding
    pattern: Pattern


def explain(text: str) -> tuple[Finding, ...]:
    """The faults that `text` shows, root cause first and without its symptoms. Empty if it shows no error."""
    log = Log(text.encode(errors="replace"))
    return tuple(match.finding for match in log.matches())


@functools.cache
def known_phrases() -> Phrases:
    """Every phrase that a pattern or a rule looks for."""
    patterns = [*rules(), *(pattern for fault in catalogue().values() for pattern in fault.patterns)]
    phrases = {*expand(["@tensorflow", "@other-software"])}
    for pattern in patterns:
        phrases.update(pattern.says, pattern.unless, *pattern.needs)
    return tuple(sorted(phrases))


class Log:
    """A log or a notebook, read once."""

    def __init__(self, data: bytes) -> None:
        if notebook.is_notebook(data):
            data = notebook.outputs(data)
        self.text = Transcript(data, known_phrases())
        self.failure = Failure(self.text)

    def matches(self, env: str | None = None, ruled_out: Collection[str] = ()) -> list[Match]:
        """The faults that the log shows. Fixes name `env`, or else the environment that the log names."""
        for rule in rules():
            if rule.overrules and (match := self._try(rule, env)):
                return [match]
        matches = self._by_wording(env, ruled_out)
        if any(match.finding.severity == "error" for match in matches):
            return sorted(matches, key=lambda match: match.finding.severity != "error")
        # The failure comes before a warning or a harmless line, even if it is not recognised.
        for rule in rules():
            if match := self._try(rule, env):
                return [match, *matches]
        return matches

    def _by_wording(self, env: str | None, ruled_out: Collection[str]) -> list[Match]:
        matches = []
        skipped = set(ruled_out)
        for fault in catalogue().values():
            if fault.id in skipped:
                continue
            for pattern in fault.patterns:
                if match := self._try(pattern, env):
                    matches.append(match)
                    skipped.update(fault.symptoms)
                    break
        return matches

    def _try(self, pattern: Pattern, env: str | None) -> Match | None:
        span, names = self._shown(pattern) if pattern.shows else (self.text.find(pattern.says), {})
        if not span or not self._in_context(pattern):
            return None

        env = env or self._environment_near(span)
        cause, fix = pattern.cause, pattern.fix
        for key, name in names.items():
            cause = cause.replace(f"{{{key}}}", name)
            fix = fix.replace(f"{{{key}}}", name)
        if env and _SHARED.search(env):
            fix = fix.replace("add {env} ", "create NEW_ENV --with ")
        finding = Finding(pattern.fault, pattern.severity, cause, fill(fix, env), self.text.quote(span))
        went_on = self.failure.has_traceback and span[1] <= self.failure.span[0]
        if pattern.survivable and went_on and not self._in_failure(pattern.says):
            finding = replace(finding, severity="warning")
        return Match(finding, pattern)

    def _shown(self, rule: Pattern) -> tuple[Span | None, dict[str, str]]:
        """Where the failure shows what a rule describes, and the names to put into the rule's words."""
        match = self.failure.last(rule.shows)
        if not match:
            return None, {}
        package = self.failure.raised_in(match)
        if rule.raised_in and package not in rule.raised_in:
            return None, {}
        importing = self.failure.importing(match)
        if (rule.importing and importing.isdisjoint(rule.importing)) or importing & set(rule.not_importing):
            return None, {}
        if rule.loss_climbs and not self.failure.loss_climbs():
            return None, {}
        names = {"package": package}
        for key, text in match.groupdict().items():
            if text:
                # An expression cannot name two groups alike, so alternatives number theirs.
                names[key.rstrip(string.digits)] = self.text.spelling(self.failure.span_of(match, key))
        if rule.found_in or rule.missing_from:
            name = sought(names)
            if not (name.apis().issuperset(rule.found_in) and name.apis().isdisjoint(rule.missing_from)):
                return None, {}
            names["name"] = name.written
            names["meant"] = name.respelt() if "{meant}" in rule.fix else ""
        if any(f"{{{key}}}" in rule.cause + rule.fix for key in names if not names[key]):
            return None, {}
        return self.failure.span_of(match), names

    def _in_context(self, pattern: Pattern) -> bool:
        if not all(self.text.find(phrases) for phrases in pattern.needs):
            return False
        if self.text.find(pattern.unless):
            return False
        if pattern.alone and len(self.text.squeezed) > _A_LINE_OR_TWO:
            return False
        if pattern.generic and not self.text.find(expand(["@tensorflow"])):
            return not self.text.find(expand(["@other-software"]))
        return True

    def _in_failure(self, phrases: Phrases) -> bool:
        failure = Transcript(self.text.excerpt(self.failure.span), known_phrases())
        return failure.find(phrases) is not None

    def _environment_near(self, span: Span) -> str | None:
        """The environment named nearest before `span`, or else after it; for a system Python, that Python."""
        before, after = self.text.surroundings(span)
        paths = _ENVIRONMENT.finditer(before + after)
        usable = [path for path in paths if not _NOT_AN_ENVIRONMENT.search(path["root"])]
        if not usable:
            return None
        earlier = [path for path in usable if path.start() < len(before)]
        path = earlier[-1] if earlier else usable[0]
        if _SYSTEM_PREFIX.fullmatch(path["root"]):
            return f"{path['root']}/bin/{path['lib'] or path['bin']}"
        return path["root"]
