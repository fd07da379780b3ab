"""A stand-in for the k3s and RKE2 supervisor: its ports, routes, authentication and routing."""
