"""The Flower ClientApp."""

from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from client_app.records import SIMULATED_FOLDER, from_records, to_records
from client_app.site_folder import SiteFolder
from client_app.worker import Worker

KIT = "fedsilo-kit"

app = ClientApp()
_worker = Worker()


@app.train()
def handle(message: Message, context: Context) -> Message:
    """Simulated sites share nodes, so there the message says which site to play.

    Only Flower's simulation sets `partition-id`; any other node takes no path from a message.
    """
    if KIT in context.node_config:
        folder = SiteFolder(Path(str(context.node_config[KIT])), deployed=True)
    elif "partition-id" in context.node_config:
        folder = SiteFolder(Path(str(message.content.config_records["fields"][SIMULATED_FOLDER])))
    else:
        raise RuntimeError("start a deployed site with `fedsilo site KIT`")
    reply = _worker.handle(from_records(message.content), folder)
    return Message(to_records(reply), reply_to=message)
