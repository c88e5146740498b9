"""How replicas exchange tensors: the `Collective` protocol and its back ends."""
