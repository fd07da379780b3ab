"""Takes a node's connections to the other cluster's pod IPs, and hands them to a gateway.

docs/operate/pod-ips.md describes the design. A router runs on every node, so it imports no HTTP,
TLS or Kubernetes client: the gateway tells it all that it needs.
"""
