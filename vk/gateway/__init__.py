"""Carries Services and names between the clusters. docs/network.md describes the design."""
