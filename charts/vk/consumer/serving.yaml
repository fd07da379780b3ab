# Unless --no-approve-serving is given.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "vk:${NAME}:serving"}
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kubelet-serving]
    verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "vk:${NAME}:serving"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "vk:${NAME}:serving"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:node:${NAME}"}]
