"""`authsrv sweep`: the ownership sweep, run by hand."""

from contextvars import Context

import click

from authsrv.cli import console
from authsrv.cli.console import node, now
from authsrv.core.text import counted
from authsrv.domain.agents.models import OwnershipStatus
from authsrv.domain.ownership.recheck import advice
from authsrv.domain.ownership.sources import sources_of
from authsrv.domain.ownership.sweep import Sweep
from authsrv.server.jobs import run_if_due


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would end, and change nothing.")
@click.option(
    "--force",
    is_flag=True,
    help="Believe a source that disowns a large share of its agents. It never ends an agent"
    " whose owner is unknown.",
)
@console.yes_option
@console.json_option
def sweep(dry_run: bool, force: bool, yes: bool) -> None:
    """Check now who owns every connected agent. Exits 1 if a source fails or seems broken."""
    # Without --force, it ends only what the next scheduled sweep would.
    if force and not dry_run and console.should_ask(yes):
        console.confirm_ending(len(_run(Sweep(node(), now(), force, dry_run=True)).ended))
    job = _run(Sweep(node(), now(), force, dry_run))
    held, counts = job.held, job.counts
    totals = {
        "confirmed": counts[OwnershipStatus.OWNER],
        "changing_hands": counts[OwnershipStatus.OUTGOING],
        "paused": counts[OwnershipStatus.DISOWNED] + counts[OwnershipStatus.GONE],
        "unknown": counts[None],
    }
    ended = [
        {
            "connection_id": one.connection_id,
            "agent_id": one.agent_id,
            "user_id": one.user_id,
            "reason": one.end_reason,
        }
        for one in job.ended
    ]
    if not dry_run:  # for those who run this from cron, beside a plain WSGI server
        Context().run(run_if_due, node(), "prune")  # what it finishes is not the operator's doing

    if console.wants_json():
        console.show({**totals, "held": held, "dry_run": dry_run, "ended": ended})
    else:
        click.echo(f"{'Would end' if dry_run else 'Ended'} {counted(len(ended), 'connection')}.")
        if ended:
            console.print_records(ended)
        if sources_of(node()) or any(totals.values()):
            said = (f"{count} {name.replace('_', ' ')}" for name, count in totals.items())
            click.echo(f"Owners: {', '.join(said)}.")
        for source in held:
            click.echo(advice(source))
    if totals["unknown"] or held:
        raise SystemExit(1)


def _run(job: Sweep) -> Sweep:
    with console.progress_bar(disable=not sources_of(job.node)) as progress:
        task = progress.add_task("Asking sources", total=job.count_due())
        for count in job:
            progress.advance(task, count)
    return job
