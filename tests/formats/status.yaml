peerings:
- name: edge-f09eab
  kind: vk
  ready: true
  tunnels:
  - server: 10.99.1.11:6443
    connected: true
    error: null
    via: null
  providerReachable: true
  providerVersion: v1.34.3
  pods:
    running: 1
    total: 1
  held: {}
  certificates:
    client: '2027-01-30T11:03:38Z'
    serving: '2027-01-30T11:03:47Z'
  problems: []
  version: 0.1.0
  namespaces:
    test-689b6a: test-689b6a-acme-6cb5bc
  options:
  - --service-ip=10.43.198.110
  - --guest=acme-6cb5bc
  - --network
  - --volumes
  runOn: consumer
  capacity:
    cpu:
      offered: '2'
      used: '0'
      free: '2'
    ephemeral-storage:
      offered: 12340592Ki
      used: '0'
      free: 12340592Ki
    memory:
      offered: 24681188Ki
      used: '0'
      free: 24681188Ki
    pods:
      offered: '250'
      used: '1'
      free: '249'
  network:
    link: up
    gateways: 1
    links: 1
    connections: 0
  volumes:
    leftOver: []
    leftOverTotal: 0
