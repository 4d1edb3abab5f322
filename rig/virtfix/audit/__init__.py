"""Finds the stacks' faults on a host, in a sosreport, or in a guest's definition."""
