"""Provisioning, joining, enrolling and revoking."""

import shutil
import subprocess

import pytest

import fedsilo
from client_app.members import Members
from client_app.site_folder import SiteFolder
from fedsilo import UserError
from server_app.coordinator import front


def private_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if b"PRIVATE KEY" in path.read_bytes()]


def test_each_kit_holds_one_private_key_that_only_its_owner_can_read(tmp_path):
    fingerprints = fedsilo.provision("fl.example.org", tmp_path, ["A", "서울 병원", "C"])
    keys = private_files(tmp_path)
    assert sorted(path.parent.name for path in keys) == ["A", "C", "coordinator", "서울 병원"]
    assert len({path.read_bytes() for path in keys}) == 4
    for path in keys:
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        assert Members.read(path.with_name("federation.toml")).all_fingerprints == fingerprints
        [unit] = path.parent.glob("*.service")
        assert f' "{path.parent}"\n' in unit.read_text()


def test_a_fingerprint_is_the_one_that_openssh_prints(tmp_path):
    if not shutil.which("ssh-keygen"):
        pytest.skip("no ssh-keygen")
    fingerprint = fedsilo.provision("localhost", tmp_path, ["A"])["A"]
    assert fingerprint in subprocess.getoutput(f"ssh-keygen -lf '{tmp_path}/A/site.pub'")


@pytest.mark.parametrize(("sites", "allows"), [("AB", True), ("ABC", False)])
def test_only_kits_of_too_few_sites_to_mask_allow_single_updates(tmp_path, sites, allows):
    fedsilo.provision("localhost", tmp_path, list(sites))
    file = tmp_path / "A/site.toml"
    file.write_text(file.read_text().replace("# train", "train"))
    assert ("update" in SiteFolder(tmp_path / "A").policy().payloads) == allows


@pytest.mark.parametrize(
    ("host", "sites", "words"),
    [
        ("https://fl.example.org", "A", "HOST:PORT"),
        ("fl.example.org:99999", "A", "HOST:PORT"),
        ("localhost; return 200", "A", "HOST:PORT"),
        ("localhost", "A,../B", "cannot be called"),
        ("localhost", "A,Coordinator", "cannot be called"),
        ("localhost", "A,B ", "single spaces"),
        ("localhost", "A,a", "only in case"),
        ("localhost", "A,A", "two sites"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, host, sites, words):
    with pytest.raises(UserError, match=words):
        fedsilo.provision(host, tmp_path / "kits", sites.split(","))
    assert not (tmp_path / "kits").exists()


def test_keys_are_never_overwritten(tmp_path):
    fedsilo.provision("localhost", tmp_path, ["A"])
    before = [path.read_bytes() for path in private_files(tmp_path)]
    with pytest.raises(UserError, match="may hold keys"):
        fedsilo.provision("localhost", tmp_path, ["B"])
    assert [path.read_bytes() for path in private_files(tmp_path)] == before


def test_a_hospital_makes_its_own_key_and_hands_over_the_public_half(tmp_path):
    fedsilo.provision("fl.example.org:443", tmp_path / "centre")
    centre, kit = tmp_path / "centre/coordinator", tmp_path / "hospital"
    own = fedsilo.join(centre / "federation.toml", kit, "St Mary")
    mailed = tmp_path / "attachment.txt"  # by a mail program that wraps nothing but adds a BOM
    mailed.write_bytes(b"\xef\xbb\xbf" + (kit / "site.pub").read_bytes().replace(b"\n", b"\r\n"))
    assert fedsilo.enrol(centre, mailed) == own
    key, file = (kit / "site.key").read_bytes(), (kit / "site.toml").read_bytes()
    assert fedsilo.join(centre / "federation.toml", kit) == own
    assert ((kit / "site.key").read_bytes(), (kit / "site.toml").read_bytes()) == (key, file)
    assert SiteFolder(kit).members().all_fingerprints == own
    assert [path.name for path in private_files(tmp_path / "centre")] == ["ca.key"]
    assert fedsilo.revoke(centre, "St Mary").keys() == {"coordinator"}


def test_a_kit_is_made_in_place_and_keeps_to_its_coordinator(tmp_path, monkeypatch):
    for name in ("ours", "theirs"):
        fedsilo.provision("localhost", tmp_path / name)
    (kit := tmp_path / "kit").mkdir()
    monkeypatch.chdir(kit)
    shutil.copy(tmp_path / "ours/coordinator/federation.toml", kit)
    fedsilo.join("federation.toml", ".", "A")
    assert kit.samefile(".")
    with pytest.raises(UserError, match="another coordinator"):
        fedsilo.join(tmp_path / "theirs/coordinator", kit)
    lines = (kit / "federation.toml").read_text().splitlines()
    (mailed := tmp_path / "mailed.toml").write_text("\r\n".join(f"  {line}" for line in lines))
    fedsilo.join(mailed, kit)
    for words, kept in {"whole certificate": lines[:6] + lines[8:], "no `ca`": lines[:3]}.items():
        mailed.write_text("\n".join(kept))
        with pytest.raises(UserError, match=words):
            fedsilo.join(mailed, kit)


def test_a_name_is_bound_to_one_key(tmp_path):
    fedsilo.provision("localhost", tmp_path, ["A"])
    centre = tmp_path / "coordinator"
    fedsilo.join(centre, tmp_path / "impostor", "A")
    with pytest.raises(UserError, match="another key"):
        fedsilo.enrol(centre, tmp_path / "impostor/site.pub")
    (tmp_path / "twin.pub").write_text((tmp_path / "A/site.pub").read_text().replace(" A\n", " B"))
    with pytest.raises(UserError, match="same key"):
        fedsilo.enrol(centre, tmp_path / "twin.pub")
    with pytest.raises(UserError, match="must never leave"):
        fedsilo.enrol(centre, tmp_path / "A/site.key")
    with pytest.raises(UserError, match="unknown site 'Z'"):
        fedsilo.revoke(centre, "Z")


def test_a_site_does_not_start_on_bad_data_or_an_open_key(kits):
    kits.edit({"policy": {"min-patients": 11}}, "harbour")
    kits.edit({"train": {"path": "nowhere.json"}}, "highway")
    (kits.path / "tunnel/site.key").chmod(0o644)
    for site, words in {"harbour": "min-patients", "highway": "nowhere", "tunnel": "600"}.items():
        with pytest.raises(UserError, match=words):
            fedsilo.site(kits.path / site)


def test_a_missing_nginx_is_named_with_its_package(kits, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(UserError, match="apt-get install nginx"):
        fedsilo.coordinator(kits.path / "coordinator")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_a_trial_listens_on_loopback_alone(host):
    assert front.listening_addresses(Members(address=host), None) in (["127.0.0.1"], ["::1"])


def test_an_experiment_cannot_name_a_site_that_is_not_enrolled(kits, tmp_path):
    fedsilo.revoke(kits.coordinator.path, "tunnel")
    with pytest.raises(UserError, match="'tunnel', which is not enrolled"):
        kits.load(tmp_path / "run")
