"""Fetching the Flitz study's data. It has no licence, so TipGuard ships none of it."""

import sys
import tempfile
import zipfile
from pathlib import Path

from tipguard.errors import TipGuardError
from tipguard.files import cache_root

REPOSITORY = "https://github.com/lhuynhm/SpinGlasses_LLMs_TuringPhaseTransitions"
COMMIT = "918139ee31be996631baecc8072b136f2d41850f"


def fetch_study(repository: str = REPOSITORY) -> Path:
    """The folder that holds the authors' pinned commit, downloaded into the user's cache on first use."""
    import pooch

    folder = cache_root() / "flitz" / COMMIT
    if folder.is_dir():
        return folder
    print(f"Fetching the study's data from {repository}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            # The commit pins the content. GitHub does not promise that an archive keeps its checksum.
            url = f"{repository}/archive/{COMMIT}.zip"
            pooch.retrieve(url, known_hash=None, path=draft, processor=pooch.Unzip(extract_dir="tree"))
            Path(draft, "tree").rename(folder)
    except (OSError, zipfile.BadZipFile) as error:
        if not folder.is_dir():  # unless another process has just fetched it
            raise TipGuardError(
                f"Cannot fetch the Flitz data into {folder.parent} ({type(error).__name__}). Check your "
                f"connection, or clone {repository} and pass its folder as --data."
            ) from error
    return folder
