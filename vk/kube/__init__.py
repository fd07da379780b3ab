"""Talking to a Kubernetes API server. Objects stay plain JSON."""
