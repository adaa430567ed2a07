"""The folder that a program's sandboxes show: a maker's installed program, or a copy of the user's own."""

import shutil
from pathlib import Path

from appliance.agents.programs.install import install_program
from appliance.agents.programs.program import Program
from appliance.errors import UserError
from appliance.recipe.schema import Recipe
from appliance.sandbox.scratch import private_folder
from appliance.utils.files import open_to_all
from appliance.utils.paths import home
from appliance.utils.progress import Progress


def prepare_program_folder(program: Program, recipe: Recipe, scratch: Path, progress: Progress) -> Path:
    """Install the program, or copy `agent.folder` into `scratch`, and return the folder."""
    if program.pinned:
        return install_program(recipe.agent.name, progress)
    # A copy stays the same for the whole run, is open to the sandbox's user, and keeps the original from harm.
    copy = private_folder(scratch) / "agent"
    try:
        if recipe.agent.folder:
            progress(f"Copying {recipe.agent.folder}")
            shutil.copytree(recipe.agent.folder, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        copy.mkdir(exist_ok=True)
        open_to_all(copy)
    except OSError as error:
        raise UserError(f"Cannot copy agent.folder: {error}", "Check that all of it can be read.") from error
    return copy


def check_folder(recipe: Recipe) -> None:
    """Raise `UserError` unless `agent.folder` is a folder that holds neither the tasks nor our state."""
    folder = Path(recipe.agent.folder).resolve()
    if not folder.is_dir():
        raise UserError(f"agent.folder = {recipe.agent.folder!r} is not a folder.", "Check the path.")
    for secret in (Path(recipe.tasks.source), Path(recipe.eval.source), home()):
        if secret.is_absolute() and secret.resolve().is_relative_to(folder):
            raise UserError(
                f"agent.folder holds {secret}, so the model could read hidden tests and fixes.",
                "Put your program into a folder of its own.",
            )
