"""The Flower ClientApp."""

from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from client_app.records import SIMULATED_FOLDER, from_records, to_records
from client_app.site_folder import SiteFolder
from client_app.worker import Worker

app = ClientApp()
_worker = Worker()


@app.train()
def handle(message: Message, context: Context) -> Message:
    """Simulated sites share nodes, so there the message says which site to play.

    Only Flower's simulation sets `partition-id`; any other node takes no path from a message.
    """
    if "partition-id" not in context.node_config:
        raise RuntimeError("this ClientApp runs in Flower's simulation only")
    folder = Path(str(message.content.config_records["fields"][SIMULATED_FOLDER]))
    reply = _worker.handle(from_records(message.content), SiteFolder(folder))
    return Message(to_records(reply), reply_to=message)
