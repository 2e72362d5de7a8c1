"""Damage for files: to their bytes, and to the values in their JSON."""

import json

_BYTES = (0, 1, 0x7F, 0x80, 0xFF, *b'"[{\\-9e')
_VALUES = (
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    10**30,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    "../x",
    "/x",
    "a\0b",
    "\ud800",
    "x" * 5000,
    [],
    [[]],
    [0],
    [-1, 2**40],
    ["x"],
    {},
    {"x": {}},
)


def with_damaged_bytes(data, rng, within=None):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        place = rng.randrange(min(within or len(data), len(data)) or 1)
        kind = rng.random()
        if kind < 0.7:
            data[place : place + 1] = [rng.choice(_BYTES) if kind < 0.5 else rng.randrange(256)]
        elif kind < 0.8:
            data[place : place + 8] = rng.choice((b"\xff" * 8, bytes(8), (1 << 40).to_bytes(8, "little")))
        elif kind < 0.9:
            data[place:place] = data[max(place - rng.randrange(1, 60), 0) : place]
        else:
            del data[place : place + rng.choice((1, 9, len(data)))]
    return bytes(data)


def with_damaged_value(text, rng):
    root = json.loads(text)
    places = []
    pending = [root]
    while pending:
        parent = pending.pop()
        # A few of each level, so that one long list does not take all the damage.
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        for key in rng.sample(keys, min(len(keys), 30)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = rng.choice(places)
    if rng.random() < 0.85:
        parent[key] = rng.choice(_VALUES)
    elif isinstance(parent, dict) and rng.random() < 0.5:
        parent[rng.choice([value for value in _VALUES if isinstance(value, str)])] = parent.pop(key)
    else:
        del parent[key]
    return json.dumps(root).encode()


def with_damaged_header(data, rng):
    """Of a safetensors file."""
    size = int.from_bytes(data[:8], "little")
    header = with_damaged_value(data[8 : 8 + size], rng)
    return len(header).to_bytes(8, "little") + header + data[8 + size :]
