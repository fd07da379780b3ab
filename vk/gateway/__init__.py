"""Carries Services and names between the clusters. docs/operate/network.md describes the design."""
