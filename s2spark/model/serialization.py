"""Convert objects to and from their saved state: nested dictionaries of arrays and JSON values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

State = dict[str, Any]
T = TypeVar("T")
Owner = TypeVar("Owner", covariant=True)


@dataclass(frozen=True)
class Codec(Generic[T]):
    """The functions that convert a value to its saved form, and back."""

    encode: Callable[[T], Any]
    decode: Callable[[Any], T]


IDENTITY: Codec[Any] = Codec(lambda value: value, lambda saved: saved)
AS_ARRAY: Codec[Any] = Codec(np.asarray, lambda saved: saved if saved.ndim else saved.item())


class Field(Protocol[Owner]):
    """Declares that `get_value` of the object is saved under `key`, and returns that value."""

    def __call__(self, key: str, get_value: Callable[[Owner], Any], codec: Codec[Any] = IDENTITY) -> Any: ...


def define_schema(construct: Callable[[Field[T]], T]) -> Codec[T]:
    """Return the codec for a function that builds an object from its fields.

    To decode, each `field` call reads the state. To encode, it reads the object and writes the state.
    """

    def encode_object(item: T) -> State:
        state = {}

        def write_field(key: str, get_value: Callable[[T], Any], codec: Codec[Any] = IDENTITY) -> Any:
            state[key] = codec.encode(value := get_value(item))
            return value

        construct(write_field)
        return state

    def decode_object(state: State) -> T:
        def read_field(key: str, get_value: Callable[[T], Any], codec: Codec[Any] = IDENTITY) -> Any:
            return codec.decode(state[key])

        return construct(read_field)

    return Codec(encode_object, decode_object)


def allow_none(codec: Codec[T]) -> Codec[T | None]:
    """Return a codec that passes None through, and applies `codec` to any other value."""
    return Codec(
        lambda value: None if value is None else codec.encode(value),
        lambda saved: None if saved is None else codec.decode(saved),
    )


def pack_list(codec: Codec[T]) -> Codec[list[T]]:
    """Return the codec of a non-empty list, which saves one concatenated array per key to reduce the file size."""
    return Codec(
        lambda items: _pack_states([codec.encode(item) for item in items]),
        lambda saved: [codec.decode(state) for state in _unpack_states(saved)],
    )


def pack_item(codec: Codec[T]) -> Codec[T]:
    """Return the codec that saves one object as `pack_list` saves a list of one."""
    list_codec = pack_list(codec)
    return Codec(lambda item: list_codec.encode([item]), lambda saved: list_codec.decode(saved)[0])


def _pack_states(states: Sequence[Any]) -> State:
    """Return one state for all `states`, in which each leaf has their "shapes" and their concatenated "values"."""
    if isinstance(states[0], dict):
        return {key: _pack_states([state[key] for state in states]) for key in states[0]}
    shapes = np.array([np.shape(value) for value in states], int)
    return {"shapes": shapes, "values": np.concatenate([np.ravel(value) for value in states])}


def _unpack_states(packed: State) -> list[Any]:
    """Return the states that `_pack_states` combined into `packed`."""
    if "shapes" not in packed:
        columns = map(_unpack_states, packed.values())
        return [dict(zip(packed, values, strict=True)) for values in zip(*columns, strict=True)]
    shapes, values = packed["shapes"], packed["values"]
    if not shapes.shape[1]:
        return list(values.tolist())
    chunks = np.split(values, np.cumsum(shapes.prod(1))[:-1])
    return [chunk.reshape(shape) for chunk, shape in zip(chunks, shapes, strict=True)]
