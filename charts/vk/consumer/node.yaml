# The node's rights, beyond those of any node, and the policy that holds its right to bind.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "vk:${NAME}"}
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/selfnodeclient]
    verbs: [create]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # The policies follow their pods, and select namespaces by their labels.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [users]
    resourceNames: ["vk:autonomy:${NAME}"]
    verbs: [impersonate]
  # For NetworkPolicies' selectors, and to see the label offload.vk/NAME, if only
  # to say that it needs --dynamic-namespaces.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # vk/node/grants.py binds these roles in each offloaded namespace, as soon as it exists.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: &offloaded
      - vk:${NAME}:offloaded:autonomy
      - vk:${NAME}:offloaded:volumes
      - vk:${NAME}:offloaded:gateway
    verbs: [get, bind]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: *offloaded
    verbs: [list, watch, create, patch, delete]
  # Earlier releases made these in their place.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: ["vk:${NAME}:autonomy", "vk:${NAME}:volumes", "vk:${NAME}:gateway"]
    verbs: [list, delete]
  # So that a restart of `vk run` sees, with no admin, which of this folder's objects it lacks.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles, clusterrolebindings, roles, rolebindings]
    resourceNames: ["vk:${NAME}", "vk:${NAME}:serving", "vk:${NAME}:persistent-volumes", "vk:${NAME}:routed"]
    verbs: [get]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: ["vk-${NAME}-grants", "vk-${NAME}-tolerations", "vk-${NAME}-volumes"]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "vk:${NAME}"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "vk:${NAME}"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:node:${NAME}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "vk:${NAME}", namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-root-ca.crt, extension-apiserver-authentication]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "vk:${NAME}", namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "vk:${NAME}"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:node:${NAME}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "vk:${NAME}", namespace: default}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "vk:${NAME}", namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "vk:${NAME}"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:node:${NAME}"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "vk-${NAME}-grants"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: [v1]
        resources: [rolebindings]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: node
      expression: request.userInfo.username == 'system:node:${NAME}'
  variables:
    - {name: labels, expression: "dyn(namespaceObject).metadata.?labels.orValue({})"}
    # The node cannot label a namespace. vk/peering/dynamic.py has the same rule.
    - name: offloaded
      expression: >-
        request.namespace in ${NAMESPACES} || (${DYNAMIC} &&
        variables.labels[?'offload.vk/${NAME}'].orValue('') in ['manual', 'overflow', 'always'] &&
        !('vk/peering' in variables.labels) && request.namespace != '${HOME}' &&
        !request.namespace.matches('^(kube|openshift|cattle|vk)(-|$)'))
    - name: subjects
      expression: >-
        {'vk:${NAME}:offloaded:autonomy': ['User', '', 'vk:autonomy:${NAME}'],
        'vk:${NAME}:offloaded:volumes': ['User', '', 'system:node:${NAME}'],
        'vk:${NAME}:offloaded:gateway': ['ServiceAccount', '${HOME}', 'vk-${NAME}-gateway']}
  validations:
    - message: vk may bind roles only in offloaded namespaces
      expression: object == null || variables.offloaded
    - message: vk may bind only the ClusterRole of the binding's own name
      expression: >-
        object == null ||
        (object.roleRef.kind == 'ClusterRole' && object.roleRef.name == object.metadata.name)
    - message: vk may bind each role only to the user or account that it is for
      expression: >-
        object == null || object.subjects.all(each,
        [string(each.kind), string(each.?namespace.orValue('')), string(each.name)] ==
        variables.subjects[object.metadata.name])
    - message: vk may not add a finalizer to a binding
      expression: >-
        object == null || object.metadata.?finalizers.orValue([]).all(each,
        oldObject != null && each in oldObject.metadata.?finalizers.orValue([]))
    - message: outside the offloaded namespaces, vk may delete only what it had there
      expression: >-
        object != null || variables.offloaded || (request.namespace != '${HOME}' &&
        oldObject.metadata.?labels['vk/peering'].orValue('') == '${NAME}')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "vk-${NAME}-grants"}
spec: {policyName: "vk-${NAME}-grants", validationActions: [Deny]}
