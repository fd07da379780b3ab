"""The provider's side of a peering: its namespaces, limits, grants and free capacity."""
