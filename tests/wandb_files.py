"""Read an offline W&B run's log: protobuf records, framed as in a LevelDB journal."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

HEADER_SIZE, BLOCK_SIZE, FULL_CHUNK, LAST_CHUNK = 7, 32768, 1, 4


def read_records(file, record_type):
    content, offset, payload, parsed = file.read_bytes(), HEADER_SIZE, b"", []
    while offset + HEADER_SIZE <= len(content):
        if (remaining := BLOCK_SIZE - offset % BLOCK_SIZE) < HEADER_SIZE:
            offset += remaining
            continue
        _, size, chunk_type = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + HEADER_SIZE : (offset := offset + HEADER_SIZE + size)]
        if chunk_type in (FULL_CHUNK, LAST_CHUNK):
            parsed.append(Record.FromString(payload))
            payload = b""
    return [getattr(record, record_type) for record in parsed if record.HasField(record_type)]


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_history(file):
    return [decode_items(history.item) for history in read_records(file, "history")]
