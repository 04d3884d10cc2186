"""`feddl credentials` and `feddl status`."""

import json
import ssl
import sys

import pytest
from cryptography import x509
from federating import in_background, until
from support import pushing

import feddl_torch as fdl
from feddl_torch.cli import main


@pytest.fixture
def feddl(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["feddl", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or capsys.readouterr().out

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def finishes(network, name="ant", serving=None, **site):
    in_background(network.session({"sites": [name]} | (serving or {})).run)
    return network.join(name, pushing([1, 2]), **site).result(20).model.w.tolist() == [1, 2]


def test_one_command_makes_private_files_and_the_coordinator_keeps_no_token(feddl, tmp_path):
    folder = tmp_path / "new"
    printed = feddl(
        "credentials", folder, "--site", "a", "--site", "b.2", "--host", "fl.example.org", "--host", "10.0.0.7"
    )
    assert str(folder / "sites" / "b.2.json") in printed
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))} == {0o600, 0o700}
    certificate = x509.load_pem_x509_certificate((folder / "server.pem").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(name.value) for name in names} == {"fl.example.org", "10.0.0.7", "localhost", "127.0.0.1", "::1"}
    token = json.loads((folder / "sites" / "a.json").read_text())["token"]
    assert [path.name for path, content in contents(folder).items() if token.encode() in content] == ["a.json"]
    assert token not in printed


def test_the_certificates_pass_strict_verification(network):
    network.serve()
    strict = network.tls()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    network.tls = lambda: strict
    assert network.connect().version() == "TLSv1.3"


def test_sites_are_added_revoked_and_renewed_in_their_places(feddl, network, tmp_path):
    (old := tmp_path / "old.json").write_bytes(network.file("ant").read_bytes())
    feddl(
        "credentials", network.folder, "--revoke", "ant", "--site", "ant", "--site", "dog", "--host", "new.example.org"
    )
    assert list(json.loads((network.folder / "roster.json").read_text())["sites"]) == ["ant", "bee", "cat", "dog"]
    with pytest.raises(fdl.NetworkError, match="revoked"):
        finishes(network, credentials=old)
    assert all(finishes(network, name) for name in ("ant", "bee", "dog"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "at least one"),
        (["--site", "dog", "--site", "ant"], "ant is taken"),
        (["--site", "Ant"], "Ant is taken"),
        (["--site", "dog", "--site", "dog"], "dog is taken"),
        (["--site", "operator"], "operator is taken"),
        (["--site", "../x"], "ASCII letters"),
        (["--site", "a,b"], "ASCII letters"),
        (["--revoke", "ant", "--revoke", "dog"], "no site 'dog'"),
        (["--host", "https://example.org:8443"], "without https:// or a port"),
        (["--site", "dog", "--authority", "system"], "already trust an authority"),
    ],
)
def test_a_refused_command_changes_nothing(words, complaint, feddl, network):
    before = contents(network.folder)
    assert complaint in feddl("credentials", network.folder, *words)
    assert contents(network.folder) == before


@pytest.mark.parametrize(("empty", "complaint"), [(False, "has no authority.pem"), (True, "holds no certificate")])
def test_a_lost_authority_is_not_replaced_by_the_systems(empty, complaint, feddl, network):
    file = network.folder / "authority.pem"
    file.write_text("") if empty else file.unlink()
    before = contents(network.folder)
    assert complaint in feddl("credentials", network.folder, "--revoke", "ant", "--site", "ant")
    assert contents(network.folder) == before
    assert "Revoked" in feddl("credentials", network.folder, "--revoke", "ant")


def test_the_systems_authorities_are_trusted_where_they_are_asked_for_again(tmp_path):
    for name in ("ant", "bee"):
        (file,) = fdl.issue_credentials(tmp_path, [name], authority="system")
        assert json.loads(file.read_text())["authority"] is None


def test_a_folder_with_other_files_is_left_alone(feddl, tmp_path):
    (tmp_path / "server.key").write_text("mine")
    assert "holds other files" in feddl("credentials", tmp_path, "--site", "a")
    assert list(contents(tmp_path).values()) == [b"mine"]


@pytest.mark.parametrize("system", [False, True])
def test_an_organisations_own_certificates_work(system, feddl, network, tmp_path, monkeypatch):
    theirs, network.folder = network.folder, tmp_path / "ours"
    # A bundle with its private key in it, as some tools write.
    (bundle := tmp_path / "ca.pem").write_text(
        (theirs / "authority.key").read_text() + (theirs / "authority.pem").read_text()
    )
    feddl("credentials", network.folder, "--site", "ant", "--authority", "system" if system else bundle)
    assert not any(b"PRIVATE" in content for content in contents(network.folder).values())
    if system:
        monkeypatch.setenv("SSL_CERT_FILE", str(theirs / "authority.pem"))
    assert finishes(network, serving={"certificate": theirs / "server.pem", "key": theirs / "server.key"})
    assert "issues its own" in feddl("credentials", network.folder, "--host", "example.org")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_credential_that_an_editor_has_saved_still_works(encoding, network):
    network.file("ant").write_text(network.file("ant").read_text(), encoding=encoding, newline="\r\n")
    assert finishes(network)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: text[:150], "not as `feddl credentials` wrote it"),
        (lambda text: "", "not as `feddl credentials` wrote it"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format"),
        (lambda text: text.replace('"token": "', '"token": " '), "token"),
        (lambda text: text.replace("\\nMII", "\\n"), "certificate in the credential file is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"authority": ""}), "wrote it.*authority"),
    ],
)
def test_a_damaged_credential_is_named_and_its_token_is_not(change, complaint, network):
    text = network.file("ant").read_text()
    network.file("ant").write_text(change(text))
    with pytest.raises(fdl.SettingError, match=complaint) as raised:
        finishes(network)
    assert json.loads(text)["token"][:20] not in str(raised.value)


def test_status_shows_the_operator_who_is_there(feddl, network):
    in_background(network.session(rounds=7).run)
    fdl.issue_credentials(network.folder, revoke=["cat"])
    network.by_hand("ant").join()
    until(lambda: network.clients.status()["activity"] == "waiting for sites")
    lines = feddl("status", network.url, "--credentials", network.file("operator")).splitlines()
    assert lines[0] == "Round 0 of 7: waiting for sites"
    assert [line.split()[:2] for line in lines[1:]] == [["ant", "online"], ["bee", "never"], ["cat", "revoked"]]
    assert "operator.json" in feddl("status", network.url, "--credentials", network.file("ant"))
