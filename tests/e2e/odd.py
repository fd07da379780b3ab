"""Objects whose managedFields a JSON library may refuse. Some can only be sent as protobuf."""

PROTOBUF = "vnd.kubernetes.protobuf"


def nested(depth):
    return b'{"f:a":' * depth + b"{}" + b"}" * depth


def secret(name, namespace, fields):
    """A Secret with these bytes as its `fieldsV1`, as the API takes it and etcd stores it."""
    entry = _message({1: b"x", 2: b"Update", 3: b"v1", 6: b"FieldsV1", 7: _message({1: fields})})
    metadata = _message({1: name.encode(), 3: namespace.encode(), 17: entry})
    kind = _message({1: b"v1", 2: b"Secret"})
    return b"k8s\0" + _message({1: kind, 2: _message({1: metadata})})


def _message(fields):
    return b"".join(_varint(n << 3 | 2) + _varint(len(v)) + v for n, v in fields.items())


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
