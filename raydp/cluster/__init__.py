"""Ray: connecting, placing replicas, keeping them warm, and noticing when they fail."""
