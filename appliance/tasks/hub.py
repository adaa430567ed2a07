"""Reading a data set on the Hugging Face hub, through the hub's own cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.tasks.layout import split_files
from appliance.tasks.streams import check_size
from appliance.utils.hub_errors import refusal_status
from appliance.utils.text import one_line, without_credentials


class HubFiles:
    """The files of a data set on the hub. `splits` maps each split to the names of its files."""

    def __init__(self, name: str, revision: str) -> None:
        # Imported late: it takes a noticeable part of a second.
        from huggingface_hub import get_cached_repo_tree, snapshot_download

        self._name = name
        self._revision = revision
        with self._translate_errors():
            # This also caches the list of files, which is what lets splits be found offline.
            card = ["README.md", ".gitattributes"]
            folder = Path(snapshot_download(name, repo_type="dataset", revision=revision or None, allow_patterns=card))
            self._commit = folder.name
            tree = get_cached_repo_tree(name, repo_type="dataset", revision=self._commit)
        self._sizes = {file.path: file.size for file in tree}
        if any(path.rpartition("/")[2] == "task.toml" for path in self._sizes):
            fix = f"Run `hf download {name} --repo-type dataset --local-dir FOLDER`, and give that folder."
            raise UserError(f"The data set {name} holds Harbor folders, which are read only from disk.", fix)
        self.splits = split_files(list(self._sizes), folder / "README.md")

    def path(self, name: str) -> Path:
        """Download one file, unless it is cached, and return where it lies."""
        from huggingface_hub import hf_hub_download

        check_size(f"{self._name}/{name}", self._sizes[name])
        with self._translate_errors():
            return Path(hf_hub_download(self._name, name, repo_type="dataset", revision=self._commit))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the hub's exceptions into errors that name the cause and the fix."""
        from huggingface_hub import errors

        name = self._name
        not_local = f"There is no file or folder {os.path.abspath(name)}"
        check_name = "Check the path or the name. For a private data set, set HF_TOKEN."
        try:
            yield
        except errors.GatedRepoError as error:
            fix = "Accept its terms on the hub, and set HF_TOKEN."
            raise UserError(f"The data set {name} is gated.", fix) from error
        except errors.RevisionNotFoundError as error:
            fix = "Give one of its branches, tags or commits."
            raise UserError(f"The data set {name} has no revision {self._revision!r}.", fix) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(f"{not_local}, and the hub has no data set {name!r}.", check_name) from error
        except Exception as error:
            if status := refusal_status(error):
                cause = f"{not_local}, and the hub refuses the data set {name!r} (HTTP {status})."
                raise UserError(cause, check_name) from error
            raise InfraError(
                f"{not_local}, and the data set {name} is not in the cache and cannot be downloaded: "
                f"{one_line(without_credentials(str(error.__cause__ or error)), 300)}",
                "Check the name, the network and the free disk space. HF_ENDPOINT names a mirror.",
            ) from error
