"""Packets as Flower records: one header and one flat array, whatever the model."""

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedsilo_core.wire import Packet

SIMULATED_FOLDER = "simulated-folder"


def to_records(packet: Packet, simulated_folder: str = "") -> RecordDict:
    flat = Array("uint8", (len(packet.buffer),), "safetensors", packet.buffer)
    config = ConfigRecord({"header": packet.header, SIMULATED_FOLDER: simulated_folder})
    return RecordDict({"fields": config, "tensors": ArrayRecord({"flat": flat})})


def from_records(records: RecordDict) -> Packet:
    header = records.config_records["fields"]["header"]
    return Packet(str(header), records.array_records["tensors"]["flat"].data)
