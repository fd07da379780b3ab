# vk's rights in the provider, by group. The chart grants them, and `vk run` checks that it has them.

# Across the provider: to see its nodes, and to tell it from any other cluster.
cluster:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - &clusterId
    apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]

# In place of those, for `vk run`, which has no agent to add up what other tenants' pods request.
capacity:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - *clusterId

# In each mapped namespace.
mapped:
  - apiGroups: [""]
    resources: [pods, configmaps, secrets, services]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, update, patch, delete]
  # Through a RoleBinding, this covers only that binding's namespace.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/ephemeralcontainers, pods/resize]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # A WebSocket is opened with a GET, and newer servers ask for create as well.
  - apiGroups: [""]
    resources: [pods/exec, pods/attach, pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [get, list]

# In each mapped namespace, with --volumes.
volumes:
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, create, patch, delete]
