"""This package runs replicas on Ray: it connects, places them, keeps them warm, and detects their failures."""
