"""The same round in stock Flower, at its quickest: no scoring, no checkpoint, and no PyTorch."""

import json
import random
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid, context):
    folder, sites = Path(context.run_config["folder"]), context.run_config["sites"]
    shapes, ends = json.loads((folder / "shapes.json").read_text()), []
    draw = np.random.default_rng(0).standard_normal
    arrays = ArrayRecord({k: Array(draw(shape, dtype=np.float32)) for k, shape in shapes.items()})
    FedAvg(fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites).start(
        grid, arrays, context.run_config["rounds"], evaluate_fn=lambda *_: ends.append(time.time())
    )
    (folder / "ends.json").write_text(json.dumps(ends[1:]))


@client.train()
def train(message, context):
    step = np.float32(random.random() / 1000)
    arrays = {key: Array(array.numpy() + step) for key, array in message.content["arrays"].items()}
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
