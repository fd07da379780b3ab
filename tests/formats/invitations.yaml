guests:
- name: acme-6cb5bc
  state: Accepted
  expires: null
  consumer: bd8c3847-d356-4be2-a515-66fce5657ce6
  node: edge-f09eab
  namespaces:
  - test-689b6a-acme-6cb5bc
  pods:
  - test-689b6a-acme-6cb5bc/web
  claims: []
  requests:
    pods: '1'
  quota: {}
