"""This package has the logic and the wording of each command other than `sweep`."""
