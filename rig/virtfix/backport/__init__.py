"""Backport requests, and the patches that go with them."""
