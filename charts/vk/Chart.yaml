apiVersion: v2
name: vk
description: Another Kubernetes cluster as a node of this one, with working logs and exec
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
