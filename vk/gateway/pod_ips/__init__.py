"""A gateway's part in --pod-ips. docs/pod-ips.md describes the design."""
