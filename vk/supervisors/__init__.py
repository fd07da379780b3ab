"""Finding every k3s or RKE2 server, and holding a tunnel to each."""
