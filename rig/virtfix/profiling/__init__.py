"""Profiles of a host: taking one, reading one, and what it says."""
