"""This package lets replicas exchange tensors. It has the `Collective` protocol and its back ends."""
