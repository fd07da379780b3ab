"""Kubernetes' conformance specs, with their pods on the virtual node. See docs/conformance.md."""
