apiVersion: v2
name: vk-liqo
description: Working logs and exec for Liqo's virtual nodes on k3s and RKE2
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
