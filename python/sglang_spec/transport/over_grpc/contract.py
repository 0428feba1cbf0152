"""The service in proto/, as `proto/generate.py` compiled it."""

from importlib import resources

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "sglang_spec.v1"
SERVICE = f"{PACKAGE}.Drafter"
METHOD = "Converse"
READY = ("sglang-spec", "ready")  # the initial metadata that admits a target

DESCRIPTOR = descriptor_pb2.FileDescriptorSet.FromString(
    resources.files(__package__).joinpath("data/drafter.binpb").read_bytes()
).file[0]

# By full name. In our own pool, so that code generated from the same file can share the process.
CLASSES = message_factory.GetMessages([DESCRIPTOR], descriptor_pool.DescriptorPool())
