"""nginx, as the one port that sites reach. It passes their calls, and refuses all else."""

import contextlib
import ipaddress
import os
import shutil
import socket
from pathlib import Path

from client_app.flower_internals import FLEET_CALLS
from client_app.members import Members
from fedsilo_core.errors import UserError

CERTIFICATE, KEY, CA, CONFIGURATION = "server.crt", "server.key", "ca.crt", "nginx.conf"
_TEMPLATE = """\
# Written at each start of `fedsilo coordinator`. Paths are relative to this folder.
daemon off;
pid nginx.pid;
error_log stderr warn;
events {{}}
http {{
    access_log off;
    server_tokens off;
    {temporary}
    upstream superlink {{
        server 127.0.0.1:{superlink};
        keepalive 16;
        keepalive_timeout 3s;  # before the SuperLink's own
    }}
    server {{
        {listen}
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        ssl_protocols TLSv1.3;
        client_max_body_size 16m;  # Flower's chunks have 5 MiB
        client_body_buffer_size 256k;
        proxy_request_buffering off;
        proxy_max_temp_file_size 0;
        proxy_buffers 16 256k;
        proxy_buffer_size 256k;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_ssl_protocols TLSv1.3;
        proxy_ssl_verify on;
        proxy_ssl_trusted_certificate {ca};
        proxy_ssl_name localhost;
        {calls}
        location / {{ return 403; }}
    }}
}}
"""


def find_nginx() -> str:
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    if not (nginx := shutil.which("nginx", path=path)):
        raise UserError(
            "the coordinator needs nginx, which keeps all but the sites' own calls from the "
            "SuperLink. On Debian or Ubuntu: sudo apt-get install nginx-light"
        )
    return nginx


def listening_addresses(members: Members, listen: str | None) -> list[str]:
    """Loopback alone if that is what the sites call; otherwise every interface."""
    if listen:
        try:
            return [str(ipaddress.ip_address(listen))]
        except ValueError:
            raise UserError(
                f"--listen takes an IP address of this machine, not '{listen}'"
            ) from None
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(members.host).is_loopback:
            return [members.host]
    if members.host == "localhost":
        return ["127.0.0.1"]
    return ["0.0.0.0", *["::"] * socket.has_dualstack_ipv6()]


def configuration(addresses: list[str], port: int, superlink: int) -> str:
    """Each call is passed under its own fixed path, so no spelling of a URL leads elsewhere."""
    hosts = (f"[{address}]" if ":" in address else address for address in addresses)
    paths = (f"/v1/fleet/{call}" for call in FLEET_CALLS)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    return _TEMPLATE.format(
        temporary="\n    ".join(f"{kind}_temp_path temporary;" for kind in kinds),
        listen="\n        ".join(f"listen {host}:{port} ssl;" for host in hosts),
        calls="\n        ".join(
            f"location = {path} {{ proxy_pass https://superlink{path}; }}" for path in paths
        ),
        superlink=superlink,
        certificate=CERTIFICATE,
        key=KEY,
        ca=CA,
    )


def command(nginx: str, folder: Path) -> list[str]:
    return [nginx, "-e", "stderr", "-p", str(folder), "-c", CONFIGURATION]
