"""Take this machine's paths out of what is passed on to others."""

import re
from typing import Any

FOLDERS = re.compile(r"(?<![\w./\\])(?:file:/|~?/(?![/\s])|[A-Za-z]:[/\\]|\\\\).*[/\\](?=[^\s/\\])")
ONNX_NOTES = ("doc_string", "producer_name", "producer_version", "domain")
CLASS_NAMES = ("id2label", "label2id", "label_names")  # Such as /m/01g317, which only looks like a path.


def without_paths(value: Any) -> Any:
    """Text or a record, with each absolute path cut to its file's name."""
    if isinstance(value, dict):
        return {key: inner if key in CLASS_NAMES else without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    return FOLDERS.sub("", value) if isinstance(value, str) else value


def strip_onnx_paths(message: Any) -> None:
    """Edit an ONNX model or any part of one, where exporters note their sources and stack traces."""
    for field in message.DESCRIPTOR.fields:  # Not ListFields, which would copy the weights.
        if field.name in ONNX_NOTES or field.full_name == "onnx.GraphProto.name":
            if (short := without_paths(text := getattr(message, field.name))) != text:
                setattr(message, field.name, short)
        elif field.name == "metadata_props":
            for entry in message.metadata_props:
                entry.key, entry.value = without_paths([entry.key, entry.value])
        elif field.message_type:
            inner = getattr(message, field.name)
            for part in [inner] * message.HasField(field.name) if hasattr(inner, "DESCRIPTOR") else inner:
                strip_onnx_paths(part)
