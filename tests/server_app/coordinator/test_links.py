"""Waiting for sites and for the coordinator, on mock links."""

import time

import pytest

import fedsilo
from client_app import service
from client_app.flower_internals import LinkError, NotActivated
from client_app.site_folder import SiteFolder
from fedsilo import RunFailed
from server_app.coordinator.transport import FleetTransport
from server_app.run_folder import RunFolder
from server_app.runner import run_experiment
from tests.support.deployments import ToKits

QUICK = {"adaptation": "none", "report.samples": 0, "faults.patience": 0.01}


class Absence(ToKits):
    """`tunnel` disconnects at a verb, for some seconds."""

    def __init__(self, kits, verb, seconds):
        super().__init__(kits, is_silent=self.is_away)
        self.verb, self.seconds, self.back = verb, seconds, None

    def is_away(self, site, request):
        if (site, request["verb"]) == ("tunnel", self.verb) and not self.back:
            self.back = time.monotonic() + self.seconds
        return site in self.absent()

    def absent(self):
        return {"tunnel"} if self.back and time.monotonic() < self.back else set()


def run_with(transport, kits, out, settings=None):
    run_experiment(kits.load(out, QUICK | (settings or {})), RunFolder(out), lambda _: transport)
    return RunFolder(out)


@pytest.mark.parametrize("verb", ["hello", "train", "mask"])
def test_a_site_that_the_sum_needs_is_named_and_awaited(kits, tmp_path, verb):
    run = run_with(Absence(kits.path, verb, 0.3), kits, tmp_path / "run")
    assert "waiting for tunnel to connect" in run.log_file.read_text()
    assert kits.kinds("harbour").count("offer") == 1


def test_one_that_is_not_needed_is_left_out(kits, tmp_path):
    kits.allow("update")
    run = run_with(Absence(kits.path, "train", 1e6), kits, tmp_path / "run", {"strategy": "fada"})
    assert "tunnel is left out: it is not connected" in run.log_file.read_text()


def test_a_trained_model_does_not_wait_for_an_absent_sites_scores(kits, tmp_path):
    run = run_with(Absence(kits.path, "evaluate", 1e6), kits, tmp_path / "run")
    assert (run.summary()["status"], run.summary()["undelivered"]) == ("completed", ["tunnel"])


def test_a_revoked_site_is_not_waited_for(kits, tmp_path):
    experiment = kits.load(tmp_path / "run", QUICK)
    for site in kits.sites:
        fedsilo.revoke(kits.coordinator.path, site)
    transport = FleetTransport(kits.coordinator, kits.sites)
    with pytest.raises(RunFailed, match="tunnel: it has been revoked"):
        run_experiment(experiment, RunFolder(tmp_path / "run"), lambda _: transport)


def test_a_link_that_returns_before_the_node_has_signed_off_does_not_end_the_site(
    kits, monkeypatch
):
    answers = iter([LinkError("down"), NotActivated(), 7])

    def go_online(self):
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    monkeypatch.setattr(service.SuperNode, "go_online", go_online)
    monkeypatch.setattr(service, "_SECONDS_BETWEEN_TRIES", 0)
    assert service.SiteService(SiteFolder(kits.path / "tunnel", deployed=True))._connect() == 7
