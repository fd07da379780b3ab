"""A gateway's part in --pod-ips. docs/operate/pod-ips.md describes the design."""
