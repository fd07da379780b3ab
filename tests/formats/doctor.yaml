peerings:
- name: edge-f09eab
  kind: vk
  brokenHop: null
  hops:
  - name: certificate
    result: ok
    detail: valid until 2027-01-30T11:03:38Z
    remedy: null
  - name: process
    result: ok
    detail: vk 0.1.0 runs as vk-edge-f09eab-6f6cf4f877-9rfzt_7d8280beda
    remedy: null
  - name: address
    result: ok
    detail: 10.43.198.110, port 10250, is this node's alone
    remedy: null
  - name: tunnel
    result: ok
    detail: 1 of 1 servers
    remedy: null
  - name: kubelet
    result: ok
    detail: answered through 10.99.1.11:6443
    remedy: null
  - name: provider
    result: ok
    detail: it sent the logs of test-689b6a/web
    remedy: null
  - name: gateway
    result: ok
    detail: 1 answer in the consumer
    remedy: null
  - name: link
    result: ok
    detail: 1 to the provider's gateways
    remedy: null
  - name: endpoints
    result: ok
    detail: the gateways keep their slices current
    remedy: null
  - name: to-pod
    result: ok
    detail: reached port 80 of an offloaded pod of test-689b6a/web, but nothing listens
      there
    remedy: null
  - name: dns
    result: ok
    detail: kubernetes.default.svc.cluster.local is 10.43.144.192
    remedy: null
  - name: to-consumer
    result: ok
    detail: a connection from the provider reached the API
    remedy: null
  problems: []
  warnings: []
