"""The files of a kit that people read and edit."""

import getpass
import sysconfig
from pathlib import Path
from typing import Any

import tomli_w

from client_app.policy import Policy
from fedsilo_core.files import FORMAT

_DATA = """\
# train = "/srv/data/train.json"  # an annotation file, a table of reports or a folder
# val = "/srv/data/val.json"
# rename = { vehicle = "car" }  # from this site's class names to the run's
# target = "/srv/data/public"  # this site's copy of the public target images, if runs use them
"""
_SITE = """\
# This file alone says where the site's data is, and what may run and leave here.
# Paths are relative to it. `fedsilo check` on this folder reads the data and sends nothing.
format = {format}
{name}
{data}
device = "auto"  # or "cpu" or "cuda"

[policy]  # an edit counts from the next message
# What may leave, beside counts of images and labels:
#   "metrics"        losses and validation scores
#   "masked-update"  this site's update, readable only in a sum with those of other sites
#   "update"         the update by itself: for FADA, the robust rules, 8 or 16 bits, or two sites
#   "own-model"      its own model, for scoring at the other sites
{payloads}
min-cohort = {policy.min_cohort}  # the fewest sites in a masked sum
min-patients = {policy.min_patients}  # to train or report on; images, where no patient is named

# tasks = ["detection", "captioning"]  # all, if unset
# strategies = ["fedavg", "fedprox"]  # all that `fedsilo strategies` lists, if unset
# custom-strategies = ["my_rule.py:MyRule"]  # code that may run here; read it first
"""
_UNIT = """\
# Check the paths and the account, then:
#   sudo cp {file} /etc/systemd/system/ && sudo systemctl enable --now {file}
[Unit]
Description=fedsilo {command}
Wants=network-online.target
After=network-online.target time-sync.target

[Service]
User={user}
ExecStart={program} {command} {kit}
Restart=always
RestartSec=60
UMask=0077
NoNewPrivileges=yes
ProtectSystem=strict
ReadWritePaths={kit}
PrivateTmp=yes

[Install]
WantedBy=multi-user.target
"""


def site_file(name: str, data: dict[str, Any], *, unmasked: bool) -> str:
    policy = Policy()
    payloads = [*policy.payloads, *["update"] * unmasked]
    return _SITE.format(
        format=FORMAT,
        name=_lines({"name": name}),
        data=_lines(data) or _DATA,
        payloads=_lines({"payloads": payloads}).strip(),
        policy=policy,
    )


def write_unit(kit: Path, command: str) -> None:
    file = f"fedsilo-{command}.service"
    program = _quoted(Path(sysconfig.get_path("scripts"), "fedsilo"))
    unit = _UNIT.format(
        file=file, command=command, user=getpass.getuser(), program=program, kit=_quoted(kit)
    )
    (kit / file).write_text(unit, "utf-8")


def _lines(values: dict[str, Any]) -> str:
    """A line a key, since a table's heading would take the keys that follow it."""
    return "".join(f"{_inline(key, value)}\n" for key, value in values.items())


def _inline(key: str, value: Any) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "{ " + ", ".join(_inline(*pair) for pair in value.items()) + " }"
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()

    return tomli_w.dumps({key: 0}).removesuffix("0\n") + text(value)


def _quoted(path: Path) -> str:
    escaped = str(path).translate({ord("\\"): "\\\\", ord('"'): '\\"', ord("%"): "%%"})
    return f'"{escaped}"'
