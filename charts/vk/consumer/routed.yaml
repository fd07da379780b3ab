# With routes between the clusters, the copies' NetworkPolicies list the consumer's pods by address.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "vk:${NAME}:routed"}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "vk:${NAME}:routed"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "vk:${NAME}:routed"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:node:${NAME}"}]
