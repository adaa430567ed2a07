"""`images list`, `images prune` and `images pull`."""

import time
from typing import Annotated

import typer

from appliance.cli.output import AsJson, progress_lines, say, show, show_json, show_table
from appliance.errors import ApplianceError, InfraError, TaskError, UserError

app = typer.Typer(help="List, prune and pull container images.", no_args_is_help=True)


@app.command("list")
def list_stored(as_json: AsJson = False) -> None:
    """List the images in the store."""
    import asyncio

    from appliance.sandbox.images.prune import list_images
    from appliance.sandbox.images.sizes import size_text

    listing = asyncio.run(list_images(progress_lines()))
    if as_json:
        return show_json(listing)
    if rows := [
        (image.reference, size_text(image.size_bytes), _minute(image.last_used), "yes" if image.in_use else "no")
        for image in listing.images
    ]:
        show_table(("REFERENCE", "SIZE", "LAST USED", "IN USE"), rows)
    total = size_text(listing.total_bytes)
    return show(f"Total: {total}, with shared layers counted once." if rows else f"No images. The store takes {total}.")


@app.command("prune")
def prune_stored(
    references: Annotated[list[str] | None, typer.Argument(metavar="REFERENCE...", help="Images to remove.")] = None,
    unused_days: Annotated[int | None, typer.Option(min=0, metavar="N", help="Images unused for N days.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every image that is not in use.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Free disk. By default only leftovers go, and layers that no image uses."""
    import asyncio

    from appliance.sandbox.images.prune import prune
    from appliance.sandbox.images.sizes import size_text

    if everything and (references or unused_days is not None):
        raise UserError("--all cannot go with a reference or --unused-days.", "Give one or the other.")
    pruned = asyncio.run(prune(progress_lines(), references or (), 0 if everything else unused_days, dry_run))
    for reference in pruned.removed:
        show(f"{'Would remove' if dry_run else 'Removed'} {reference}")
    for reference in pruned.in_use:
        show(f"Kept {reference}, which a running process uses")
    show(f"{'Would free' if dry_run else 'Freed'} {size_text(pruned.freed_bytes)}.")


@app.command()
def pull(references: Annotated[list[str], typer.Argument(metavar="REFERENCE...")]) -> None:
    """Pull images ahead of a run. One that fails does not stop the others."""
    import asyncio

    from appliance.sandbox.images.reference import parse_reference
    from appliance.sandbox.images.store import ImageStore

    names = list(dict.fromkeys(str(parse_reference(reference)) for reference in references))
    store, failures = ImageStore(), list[ApplianceError]()

    async def pull_one(name: str) -> None:
        try:
            await store.pull(name, progress_lines())
            show(f"Ready: {name}")
        except (TaskError, InfraError) as error:
            failures.append(error)
            say(f"Error: {error}")

    async def pull_all() -> None:
        try:
            if (estimate := await store.estimate(names)).images:
                say(str(estimate))
        except InfraError as error:
            say(f"No estimate. {error.cause}")
        await asyncio.gather(*map(pull_one, names))

    asyncio.run(pull_all())
    if failures:
        raise typer.Exit(1 if any(isinstance(error, InfraError) for error in failures) else 2)


def _minute(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
