"""Packets as Flower records: one header and one flat array, whatever the model."""

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedsilo_core.wire import Packet

SIMULATED_FOLDER = "simulated-folder"
TICKET = "ticket"
"""In a deployment, the same for a message and its repeats."""
KEEP, REUSE = "keep", "reuse"
"""Name a buffer that a deployed site keeps, so that a model it has scored is not sent again."""


def flat_array(buffer: bytes) -> Array:
    return Array("uint8", (len(buffer),), "safetensors", buffer)


def to_records(packet: Packet, fields: dict[str, str] | None = None) -> RecordDict:
    return records_of(packet.header, flat_array(packet.buffer), fields or {})


def records_of(header: str, flat: Array, fields: dict[str, str]) -> RecordDict:
    config = ConfigRecord({"header": header, **fields})
    return RecordDict({"fields": config, "tensors": ArrayRecord({"flat": flat})})


def from_records(records: RecordDict) -> Packet:
    header = records.config_records["fields"]["header"]
    return Packet(str(header), records.array_records["tensors"]["flat"].data)
