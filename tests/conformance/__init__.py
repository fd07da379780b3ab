"""Kubernetes' conformance specs on the virtual node. See docs/develop/conformance.md."""
