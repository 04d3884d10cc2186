"""The `feddl` command."""

import sys
import warnings

import typer

from feddl_torch.cli.audit import audit
from feddl_torch.cli.demo import demo
from feddl_torch.cli.network import credentials, status
from feddl_torch.cli.plan import plan
from feddl_torch.cli.report import report
from feddl_torch.errors import FedDLError

app = typer.Typer(
    help="Federated training with differential privacy.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # A traceback with local variables would show clients' data.
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(plan)
app.command()(audit)
app.command()(report)
app.command()(credentials)
app.command()(status)


def main() -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
        try:
            app(prog_name="feddl")
        except (FedDLError, OSError) as error:
            sys.exit(f"Error: {error}")
