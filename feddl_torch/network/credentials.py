"""A folder of credentials: the coordinator's roster and certificate, and one file for each site."""

import hashlib
import hmac
import json
import re
import secrets
import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import Field

from feddl_torch.errors import FedDLError, SettingError
from feddl_torch.network import certificates
from feddl_torch.network.messages import MOST_SITES, SITE_NAME, Message, SiteName, Token
from feddl_torch.storage.files import explained, replace_file

OPERATOR = "operator"
ROSTER, CERTIFICATE, KEY = "roster.json", "server.pem", "server.key"
_AUTHORITY, _AUTHORITY_KEY = "authority.pem", "authority.key"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Credential(Message):
    """Without an `authority`, the coordinator's certificate must be one that the system trusts."""

    format: Literal[1]
    name: SiteName
    token: Annotated[Token, Field(repr=False)]
    # An empty one would also mean the system's.
    authority: Annotated[str, Field(min_length=1)] | None

    def tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cadata=self.authority)
        except ssl.SSLError, TypeError, ValueError:
            raise SettingError("the certificate in the credential file is damaged; copy the file again") from None


class Roster(Message):
    """The digest of each site's token, or `None` once it is revoked. A site's position is its client id."""

    format: Literal[1]
    operator: Token
    sites: Annotated[dict[SiteName, Token | None], Field(max_length=MOST_SITES)]

    def admits(self, name: str, token: str) -> bool:
        known = self.operator if name == OPERATOR else self.sites.get(name)
        return hmac.compare_digest(known or "", _digest(token))


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def read[Kind: Message](kind: type[Kind], path: Path) -> Kind:
    with explained(path):
        content = path.read_bytes()
    try:
        # The json module also reads a file that an editor has saved with a byte-order mark, or as UTF-16.
        return kind.decode(json.dumps(json.loads(content)).encode())
    except ValueError as error:
        cause = "it is not JSON" if isinstance(error, UnicodeError) else error
        raise SettingError(f"{path} is not as `feddl credentials` wrote it: {cause}") from None


class LiveRoster:
    """The roster as its file is now, so that a revocation needs no restart."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ROSTER
        if not self._path.is_file():
            raise SettingError(f"{folder} has no {ROSTER}; name a folder that `feddl credentials` has made")
        self._stamp: object = None
        self.current()

    def current(self) -> Roster:
        with explained(self._path):
            stat = self._path.stat()
        if (stamp := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) != self._stamp:
            self._roster, self._stamp = read(Roster, self._path), stamp
        return self._roster

    def last_good(self) -> Roster:
        """A file that is being copied in must not end a run. No request is let in meanwhile."""
        with suppress(FedDLError):
            self.current()
        return self._roster


def issue(
    folder: Path, sites: Sequence[str], hosts: Sequence[str], revoke: Sequence[str], authority: str | None
) -> list[Path]:
    """Make or change the folder, and return the new sites' files. A request that is refused changes nothing."""
    names = [certificates.host_name(host) for host in dict.fromkeys([*hosts, *_LOOPBACK])]
    trusted = None if authority in (None, "system") else _own_authority(Path(str(authority)).expanduser())
    if new := not (folder / ROSTER).exists():
        if not sites:
            raise SettingError(f"{folder} holds no credentials yet; name the sites to make them for")
        _checked({}, sites, revoke)
    elif authority and (trusted or (folder / _AUTHORITY).exists()):
        raise SettingError(f"the sites of {folder} already trust an authority; for another, name a new folder")
    elif sites and not authority:
        if not (folder / _AUTHORITY).exists():
            raise SettingError(
                f"{folder} has no {_AUTHORITY} for new credentials to trust; restore it, or if the folder was made "
                "with `--authority system`, say that again"
            )
        _own_authority(folder / _AUTHORITY)
    if hosts and (authority or not (new or (folder / _AUTHORITY_KEY).exists())):
        raise SettingError(f"a certificate for a host needs {_AUTHORITY_KEY}; your own authority issues its own")
    with explained(folder):
        if new and folder.is_dir() and any(folder.iterdir()):
            raise SettingError(f"{folder} holds other files, which could be overwritten; name a new folder")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "sites").mkdir(mode=0o700, exist_ok=True)
        with FileLock(folder / "lock", mode=0o600):
            roster = None if new else read(Roster, folder / ROSTER)
            digests = _checked(roster.sites if roster else {}, sites, revoke)
            if trusted:
                _write(folder / _AUTHORITY, trusted)
            elif new and not authority:
                _write_pair(folder / _AUTHORITY, folder / _AUTHORITY_KEY, certificates.new_authority())
            if hosts or (new and not authority):
                pair = certificates.new_server((folder / _AUTHORITY_KEY).read_bytes(), names)
                _write_pair(folder / CERTIFICATE, folder / KEY, pair)
            operator = roster.operator if roster else _enrol(folder, OPERATOR, folder / f"{OPERATOR}.json")
            files = {name: folder / "sites" / f"{name}.json" for name in sites}
            digests |= {name: _enrol(folder, name, path) for name, path in files.items()}
            _write(folder / ROSTER, _text(Roster(format=1, operator=operator, sites=digests)))
    return list(files.values())


def _own_authority(path: Path) -> bytes:
    with explained(path):
        content = path.read_bytes()
    try:
        return certificates.only_certificates(content)
    except ValueError:
        raise SettingError(f"{path} holds no certificate in PEM format (BEGIN CERTIFICATE)") from None


def _checked(enrolled: dict[str, str | None], sites: Sequence[str], revoke: Sequence[str]) -> dict[str, str | None]:
    """The roster after the revocations, if the new sites fit it."""
    if unknown := [name for name in revoke if name not in enrolled]:
        raise SettingError(f"there is no site {unknown[0]!r} to revoke")
    digests = enrolled | dict.fromkeys(revoke)
    # Some file systems take names that differ in case for one.
    taken = {name.lower() for name in digests if digests[name] or name not in sites} | {OPERATOR}
    for name in sites:
        if not re.fullmatch(SITE_NAME, name):
            raise SettingError(f"a site's name is up to 63 ASCII letters, digits, '.', '_' and '-'; not {name!r}")
        if name.lower() in taken:
            raise SettingError(f"the name {name} is taken; to give a site a new credential, revoke its old one")
        taken.add(name.lower())
    if len({*digests, *sites}) > MOST_SITES:
        raise SettingError(f"a roster holds at most {MOST_SITES:,} sites")
    return digests


def _enrol(folder: Path, name: str, path: Path) -> str:
    """Write a credential file, and return the digest of its token."""
    token, authority = secrets.token_hex(32), folder / _AUTHORITY
    trusted = authority.read_text() if authority.exists() else None
    _write(path, _text(Credential(format=1, name=name, token=token, authority=trusted)))
    return _digest(token)


def _text(message: Message) -> bytes:
    return f"{message.model_dump_json(indent=1)}\n".encode()


def _write_pair(certificate: Path, key: Path, contents: tuple[bytes, bytes]) -> None:
    _write(key, contents[1])
    _write(certificate, contents[0])


def _write(path: Path, content: bytes) -> None:
    replace_file(path, content, mode=0o600)
