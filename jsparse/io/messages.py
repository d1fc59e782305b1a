"""Protobuf classes for TensorFlow's messages, in a pool of their own so as never to clash."""

import functools
from types import SimpleNamespace
from typing import Any, TypeAlias

from jsparse._core.extras import require

# The classes are made at run time.
Message: TypeAlias = Any

# Each field is "[repeated | oneof] type name number".
_SCHEMA = {
    # tf.train.Example, and with `lists` SequenceExample. A map is a repeated entry, and a float is
    # kept as its bits.
    "Example": ["Features features 1", "FeatureLists lists 2"],
    "FeatureLists": ["repeated ListEntry entries 1"],
    "ListEntry": ["bytes key 1", "FeatureList value 2"],
    "FeatureList": ["repeated Feature steps 1"],
    "Features": ["repeated Entry entries 1"],
    "Entry": ["bytes key 1", "Feature value 2"],
    "Feature": ["oneof BytesList bytes 1", "oneof FloatList float32 2", "oneof Int64List int64 3"],
    "BytesList": ["repeated bytes values 1"],
    "FloatList": ["repeated fixed32 values 1"],
    "Int64List": ["repeated int64 values 1"],
    # TensorProto.
    "Tensor": [
        "int32 dtype 1",
        "Shape shape 2",
        "bytes content 4",
        "repeated float float_val 5",
        "repeated double double_val 6",
        "repeated int32 int_val 7",
        "repeated bytes string_val 8",
        "repeated float scomplex_val 9",
        "repeated int64 int64_val 10",
        "repeated bool bool_val 11",
        "repeated double dcomplex_val 12",
        "repeated int32 half_val 13",
        "repeated uint32 uint32_val 16",
        "repeated uint64 uint64_val 17",
    ],
    "Shape": ["repeated Dimension dimensions 2"],
    "Dimension": ["int64 size 1"],
}


@functools.cache
def messages() -> SimpleNamespace:
    """A namespace of the classes, and of `DecodeError`."""
    descriptors = require("google.protobuf.descriptor_pb2")
    Field = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="jsparse.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for *label, kind, field_name, number in map(str.split, fields):
            field = message.field.add(name=field_name, number=int(number))
            field.label = Field.LABEL_REPEATED if label == ["repeated"] else Field.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = Field.TYPE_MESSAGE, kind
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
            if label == ["oneof"]:
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="kind")
    classes = require("google.protobuf.message_factory").GetMessages([file])
    return SimpleNamespace(**classes, DecodeError=require("google.protobuf.message").DecodeError)
