"""The kubelet's HTTPS API: who may call, logs, streams and usage."""
