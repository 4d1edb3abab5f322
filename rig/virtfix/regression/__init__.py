"""Regression jobs: two sides measured in turn, and a judge of their difference."""
