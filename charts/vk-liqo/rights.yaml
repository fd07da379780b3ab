# The hook's roles. templates/rights.yaml renders them, and `vk liqo` checks them.
# ${HOME} is the release's namespace.
- scope: cluster
  rules:
    - apiGroups: [""]
      resources: [nodes]
      verbs: [list, watch]
    - apiGroups: [certificates.k8s.io]
      resources: [certificatesigningrequests]
      verbs: [create, get]
    # This gets a certificate for any node name: RBAC cannot narrow it. See docs/operate/security.md.
    - apiGroups: [certificates.k8s.io]
      resources: [certificatesigningrequests/nodeclient]
      verbs: [create]
- scope: authorities
  namespace: kube-system
  rules:
    - apiGroups: [""]
      resources: [configmaps]
      resourceNames: [kube-root-ca.crt, extension-apiserver-authentication]
      verbs: [get]
- scope: servers
  namespace: default
  rules:
    - apiGroups: [discovery.k8s.io]
      resources: [endpointslices]
      resourceNames: [kubernetes]
      verbs: [list, watch]
- scope: report
  namespace: "${HOME}"
  rules:
    - apiGroups: [coordination.k8s.io]
      resources: [leases]
      verbs: [create, patch, delete]
