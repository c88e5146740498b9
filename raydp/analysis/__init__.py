"""Pure functions on records: speed, scaling, and which trial to take."""
