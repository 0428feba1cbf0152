"""Changes parts of a message at random. The decoders refuse some results, and let most through."""

import math

import numpy as np
from msgspec import inspect

from sglang_spec.protocol import messages as m

CHANCE = 0.12  # for each part
_BUFFERS = {"asks": m.ASK, "trees": m.TREE, "confidences": m.CONFIDENCE}
_BUFFERS |= {"tokens": m.TOKEN, "pending": m.TOKEN}
_BUFFERS |= {"parents": m.PARENT, "pending_parents": m.PARENT}
_TYPES = {kind: inspect.type_info(kind) for kind in (*m.ToDrafter.__args__, *m.ToTarget.__args__)}


def garble(rng, message):
    return _garble(rng, message, _TYPES[type(message)])


def _garble(rng, value, kind, name=""):
    match kind:
        case inspect.StructType():
            return kind.cls(
                *(_garble(rng, getattr(value, f.name), f.type, f.name) for f in kind.fields)
            )
        case inspect.ListType():
            items = [_garble(rng, item, kind.item_type) for item in value]
            if items and rng.random() < CHANCE:
                return rng.choices(items, k=rng.randint(0, 6))
            return items
        case inspect.BytesType():
            items = np.frombuffer(value, _BUFFERS[name]).copy()
            for column in [items[field] for field in items.dtype.names or ()] or [items]:
                _garble_column(rng, column)
            return items.tobytes()
    if rng.random() > CHANCE:
        return value
    match kind:
        case inspect.IntType():
            return _integer(rng, value, kind.le)
        case inspect.FloatType():
            return rng.choice([0.0, 5e-324, kind.le, rng.random()])
        case inspect.BoolType():
            return not value
    return value


def _garble_column(rng, column):
    while len(column) and rng.random() < CHANCE:
        place = rng.randrange(len(column))
        if column.dtype.kind == "f":
            column[place] = rng.choice([0.0, -0.0, 1e-45, 1.0, 1.0, rng.random(), math.nan])
        else:
            column[place] = _integer(rng, int(column[place]), np.iinfo(column.dtype).max // 2)


def _integer(rng, value, most):
    near = min(most, max(0, value + rng.randint(-3, 3)))
    return rng.choice([0, most, near, near])
