"""A site's side of a masked sum: it offers an update, then masks it for a cohort that it checks.

Two sums that differ by one member would reveal that member, and training is repeatable. So a site
notes for good which cohort had each round's draw of images, and gives that draw to no other.
A member with other data or another stored state makes another cohort.
"""

import hmac
import json
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from client_app import fixed_point
from client_app.masks import add_masks
from client_app.messages import Fault, Job, Offer, Refusal, Refused, Request, SiteFault
from client_app.session import Session
from client_app.silo import Silo
from client_app.site_folder import SiteFolder
from fedsilo_core.digest import digest, full_digest
from fedsilo_core.files import FORMAT, check_format, read_json, write_json
from fedsilo_core.keys import is_signed, public_text, sign
from fedsilo_core.wire import Groups, Packet, Tensors, unpack
from models.roles import flaw_of
from strategies.averaging import site_weights
from strategies.base import Strategy


def cohort_shares(
    offers: Iterable[Offer], options: Strategy.Options, quorum: int
) -> dict[str, float]:
    """From signed counts, so that the server cannot weigh all members but one by 0."""
    return site_weights({offer.site: offer.examples for offer in offers}, options, quorum)


class CohortMember:
    def __init__(self, session: Session, silo: Silo, folder: SiteFolder, request: Request) -> None:
        self._session, self._silo, self._folder, self._request = session, silo, folder, request
        self._job: Job = session.job
        self._key = folder.key()

    def choose_seed(self) -> int:
        """The run's, unless its draw for this round has gone to other sites than are now asked."""
        record = self._read_record(self._draw(self._job.seed))
        is_spent = record and record["sites"] != sorted(self._job.trainers)
        return secrets.randbits(63) if is_spent or self._request.fresh else self._job.seed

    def offer(self, update: Groups, seed: int, asked: Packet, start: Tensors) -> Offer:
        """Checks the update as the server would, and holds it until the cohort is known."""
        for group, tensors in update.items():
            for key, tensor in tensors.items():
                role = self._session.roles.get(key) if group == "model" else None
                if flaw := flaw_of(key, tensor, role):
                    raise SiteFault(Fault.NON_FINITE, f"{group}/{key} {flaw}")
        request, secret = self._request, X25519PrivateKey.generate()
        exchange = [request.verb, request.round, request.turn, request.precision, request.as_sent]
        accepted = None if request.as_sent else request.accepted
        offer = Offer(
            site=self._silo.name,
            examples=len(self._silo.train.samples),
            context=full_digest(self._session.digest, json.dumps(exchange), asked.buffer),
            layout=fixed_point.layout_digest(update),
            draw=self._draw(seed),
            state=self._keyed(self._folder.stored_state(request.run, accepted)),
            mask_key=secret.public_key().public_bytes_raw().hex(),
        )
        offer = offer.model_copy(update={"signature": sign(self._key, offer.signed_part())})
        held = {"offer": offer.dump(), "secret": secret.private_bytes_raw().hex()}
        held["job"] = self._session.digest
        changes = fixed_point.flat_changes(update, start)
        self._folder.hold_update(request.run, Packet.of(held, {"changes": changes}))
        return offer

    def masked_update(self, min_cohort: int) -> Tensors:
        packet = self._folder.held_update(self._request.run)
        held = json.loads(packet.header)
        own, cohort = Offer.parse(held["offer"]), self._request.cohort
        if held["job"] != self._session.digest:
            raise Refused(Refusal.COHORT, "the job has changed since the offer")
        self._check(cohort, own, min_cohort)
        shares = cohort_shares(cohort, self._session.options, self._job.quorum)
        self._spend(own.draw, cohort, shares)
        vectors = fixed_point.to_integers(unpack(packet.buffer)["changes"], shares[own.site])
        secret = X25519PrivateKey.from_private_bytes(bytes.fromhex(held["secret"]))
        shown = full_digest(*sorted(offer.signed_part() for offer in cohort)).encode()
        add_masks(vectors, own.site, secret, {o.site: o.mask_key for o in cohort}, shown)
        return vectors

    def _check(self, cohort: Sequence[Offer], own: Offer, min_cohort: int) -> None:
        """Members must have had the same job and model, or the others' updates could be zeros."""
        keys = self._folder.members().sites | {own.site: public_text(self._key.public_key())}
        for offer in cohort:
            if offer.site not in keys:
                raise Refused(Refusal.PEERS, f"'{offer.site}' is not listed")
            if not is_signed(keys[offer.site], offer.signed_part(), offer.signature):
                raise Refused(Refusal.COHORT, f"the offer of '{offer.site}' has a false signature")
            if (offer.context, offer.layout) != (own.context, own.layout):
                raise Refused(Refusal.COHORT, f"'{offer.site}' was sent another job or model")
        if own not in cohort or len({offer.site for offer in cohort}) < len(cohort):
            raise Refused(Refusal.COHORT, "it lacks this site's offer, or names a site twice")
        if len(cohort) < min_cohort:
            raise Refused(Refusal.COHORT_SIZE, f"it has {len(cohort)} sites")

    def _spend(self, draw: str, cohort: Sequence[Offer], shares: dict[str, float]) -> None:
        members = sorted([o.site, o.draw, o.state, shares[o.site]] for o in cohort)
        record = {"format": FORMAT, "sites": sorted(shares), "cohort": digest(members)}
        if (earlier := self._read_record(draw)) and earlier != record:
            raise Refused(Refusal.MASKED_BEFORE)
        write_json(self._record_file(draw), record)

    def _draw(self, seed: int) -> str:
        files = digest([sample.path.name for sample in self._silo.train.samples])
        draw = [self._job.spec.task, files, seed, self._request.round]
        return self._keyed(json.dumps(draw).encode())

    def _keyed(self, content: bytes) -> str:
        """A name that tells others nothing of the content."""
        secret = full_digest("fedsilo names", str(self._key.private_numbers().private_value))
        return hmac.digest(secret.encode(), content, "sha256").hex()

    def _read_record(self, draw: str) -> dict[str, object]:
        if not (path := self._record_file(draw)).exists():
            return {}
        record: dict[str, object] = read_json(path)
        check_format(record.get("format"), path)
        return record

    def _record_file(self, draw: str) -> Path:
        return self._folder.path / "masked" / f"{draw}.json"
