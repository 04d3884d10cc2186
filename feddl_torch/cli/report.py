"""`feddl report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feddl_torch.errors import SettingError
from feddl_torch.report.page import render_page
from feddl_torch.storage.files import replace_file


def report(
    run_dirs: Annotated[list[Path], Argument(metavar="RUN_DIR...", help="The run_dir of each run to show.")],
    output: Annotated[Path, Option(help="The HTML file to write.")] = Path("report.html"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write one self-contained HTML page with the guarantee, curves and settings of each run."""
    output = output.expanduser()
    # No file of a run folder has such a name, so none can be replaced.
    if output.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"--output must name a file that ends in .html, not {output}")
    if output.exists() and not overwrite:
        raise SettingError(f"{output} already exists; name another --output, or add --overwrite")
    # A folder's name need not be valid Unicode.
    replace_file(output, render_page(run_dirs).encode(errors="backslashreplace"))
    print(f"Saved {output}")
