# With --volumes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "vk:${NAME}:offloaded:volumes"}
rules:
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "vk:${NAME}:persistent-volumes"}
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "vk:${NAME}:persistent-volumes"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "vk:${NAME}:persistent-volumes"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:node:${NAME}"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "vk-${NAME}-volumes"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: node
      expression: request.userInfo.username == 'system:node:${NAME}'
  variables:
    - name: all
      expression: "[object, oldObject].filter(v, v != null)"
  validations:
    - message: vk may write only volumes of the CSI driver ${NAME}.vk
      expression: variables.all.all(v, has(v.spec.csi) && v.spec.csi.driver == '${NAME}.vk')
    # A node may read the Secrets that its pods' volumes name.
    - message: vk may not name a Secret in a volume
      expression: >-
        request.operation != 'CREATE' || !has(object.spec.csi) ||
        object.spec.csi.all(field, !field.endsWith('SecretRef'))
    # Another provisioner would delete whichever of its disks the volume's handle names.
    - message: vk may not hand a volume to another provisioner
      expression: >-
        object == null || !has(object.metadata.annotations) ||
        ['pv.kubernetes.io/provisioned-by', 'pv.kubernetes.io/migrated-to'].all(key,
        !(key in object.metadata.annotations) || object.metadata.annotations[key] == '${NAME}.vk')
    # A namespace's label cannot be read here. But only an offloaded one lets the node have this right.
    - message: vk may make a volume only for a claim in an offloaded namespace
      expression: >-
        request.operation != 'CREATE' || (has(object.spec.claimRef) &&
        (object.spec.claimRef.namespace in ${NAMESPACES} || (${DYNAMIC} &&
        authorizer.group('').resource('persistentvolumeclaims').subresource('status')
        .namespace(object.spec.claimRef.namespace).check('patch').allowed())))
    - message: vk may change only the capacity in a volume's spec
      expression: >-
        request.operation != 'UPDATE' || (size(object.spec) == size(oldObject.spec) &&
        object.spec.all(field, field == 'capacity' || (field in oldObject.spec &&
        object.spec[field] == oldObject.spec[field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "vk-${NAME}-volumes"}
spec: {policyName: "vk-${NAME}-volumes", validationActions: [Deny]}
