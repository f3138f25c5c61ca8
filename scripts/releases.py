"""Notice the releases that the matrix lacks, audit them, and show or write the change."""

import contextlib
import datetime
import difflib
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import click
import tomlkit

import audit
import locks
from audits import proposals
from audits.common import AuditError, Kind, script
from audits.proposals import Proposal
from tfmetal_setup import matrix as matrices
from tfmetal_setup.errors import SetupError
from tfmetal_setup.matrix import lock
from tfmetal_setup.util import files, schema


@dataclass(frozen=True)
class Draft:
    """A matrix's text, and the folder that has its locks."""

    text: str
    locks: Path


def _attempt(proposal: Proposal, draft: Draft, folder: Path, kinds: Collection[Kind]) -> Draft:
    """Apply a proposal to a copy of the draft in a new folder, and audit that."""
    document = tomlkit.parse(draft.text)
    ids = proposal.edit(document)
    if not ids:
        raise AuditError("no stack can take it")
    document["updated"] = datetime.date.today()
    changed = Draft(tomlkit.dumps(document), shutil.copytree(draft.locks, folder / "locks"))
    file = folder / "matrix.toml"
    document.pop("locks", None)  # the copy's are beside it
    files.write(file, tomlkit.dumps(document))
    matrix = matrices.load(file)

    stacks = [stack for stack in matrix.stacks if stack.id in ids]
    for stack in stacks:
        lock.path(matrix, stack).write_text(locks.generate(matrix, stack, upgrade=True))
        lock.path_for_windows(matrix, stack).write_text(
            locks.generate_for_windows(matrix, stack, upgrade=True)
        )
    with contextlib.closing(audit.Run(matrix, file, kinds).audit(stacks)) as failures:
        first_failure = next(failures, None)
    if first_failure:
        raise AuditError(f"{first_failure} failed")
    return changed


def _show_difference(before: Draft, after: Draft) -> None:
    click.echo()
    for line in difflib.unified_diff(
        before.text.splitlines(), after.text.splitlines(), "now", "then", lineterm=""
    ):
        click.echo(line)
    for file in sorted(after.locks.glob("*.txt")):
        moved = locks.changes(before.locks / file.name, file.read_text())
        if moved:
            locks.show_changes(file.name, moved)


def _try_each(wanted: list[Proposal], file: Path, kinds: Collection[Kind], *, write: bool) -> list[Proposal]:
    """Each proposal builds on those that passed before it. Returns those that the matrix still lacks."""
    original = Draft(schema.read_text(file), matrices.load(file).locks)
    draft = original
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, proposal in enumerate(wanted):
            click.echo(f"\nTrying {proposal}")
            try:
                draft = _attempt(proposal, draft, Path(scratch, str(number)), kinds)
            except (AuditError, SetupError) as error:
                click.echo(f"Left out: {error}")
                failed.append(proposal)
        _show_difference(original, draft)
        if write and draft != original:
            shutil.copytree(draft.locks, original.locks, dirs_exist_ok=True)
            files.write(file.resolve(), draft.text)
    return failed if write else wanted


@script
@click.option("--matrix", "file", type=Path, default=matrices.BUILT_IN, help="A team's own matrix.")
@click.option("--list", "list_only", is_flag=True, help="Only list the releases.")
@click.option("--write", is_flag=True, help="Write the changes that pass, with their locks and results.")
@audit.only_option
def main(file: Path, list_only: bool, write: bool, kinds: tuple[Kind, ...]) -> None:
    """List the releases of TensorFlow, Keras and the plugin that the matrix lacks, and try each on a copy.

    The exit status is 1 for as long as the matrix lacks one.
    """
    lacking = proposals.find(matrices.load(file))
    if not lacking:
        click.echo("Nothing is new.")
        return
    click.echo("The matrix lacks:")
    for proposal in lacking:
        click.echo(f"  {proposal}")
    if not list_only:
        lacking = _try_each(lacking, file, kinds, write=write)
    if lacking:
        raise click.ClickException("Take each release in with --write, or name it in locks/declined.toml.")


if __name__ == "__main__":
    main()
