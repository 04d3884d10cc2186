"""`feddl credentials` and `feddl status`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feddl_torch.errors import NetworkError, SettingError
from feddl_torch.network import issue_credentials, needing_extra


def credentials(
    folder: Annotated[Path, Argument(help="The folder to make, or to change.")],
    site: Annotated[list[str] | None, Option(help="A site to enrol. Repeat it for each.")] = None,
    host: Annotated[list[str] | None, Option(help="A name or address by which sites reach the coordinator.")] = None,
    revoke: Annotated[list[str] | None, Option(help="A site to refuse from now on.")] = None,
    authority: Annotated[
        str | None, Option(help="Your own CA certificate, or 'system', in place of a new authority.")
    ] = None,
) -> None:
    """Make a certificate authority, the coordinator's certificate, and one revocable credential file a site."""
    if not (site or host or revoke):
        raise SettingError("name at least one --site, --host or --revoke")
    files = issue_credentials(folder, site or (), hosts=host or (), revoke=revoke or (), authority=authority)
    for name in revoke or ():
        print(f"Revoked the credential of {name}.")
    if host:
        print(f"The coordinator's certificate is for {', '.join(host)} and loopback.")
    for file in files:
        print(f"Give {file} to that site, and to nobody else.")


def status(
    url: Annotated[str, Argument(help="The coordinator, such as https://localhost:8443.")],
    credentials: Annotated[Path, Option(help="The operator.json in the folder of credentials.")],
) -> None:
    """Show what a running coordinator is doing, and which of its sites are there."""
    with needing_extra():
        from feddl_torch.network.credentials import Credential, read
        from feddl_torch.network.link import Link
        from feddl_torch.network.messages import Refusal, Status
    with closing(Link(url, read(Credential, credentials.expanduser()), wait=0)) as link:
        try:
            found = link.get("status", Status)
        except Refusal:
            found = None
    if found is None:
        raise NetworkError(f"{url} does not lead to a coordinator")
    print(f"Round {found.round} of {found.rounds}: {found.activity}")
    width = max((len(site.name) for site in found.sites), default=0)
    for site in found.sites:
        state = f"{site.state} ({site.reason})" if site.reason else site.state
        turns = "" if site.answered is None else f"answered {site.answered}, missed {site.missed}"
        print(f"{site.name:<{width}}  {state:<16}  {turns}".rstrip())
