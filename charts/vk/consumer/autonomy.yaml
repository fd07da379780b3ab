# The right to keep pods bound through an outage. vk/pods/autonomy.py says how it is used.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "vk:${NAME}:offloaded:autonomy"}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "vk-${NAME}-tolerations"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: node
      expression: request.userInfo.username == 'vk:autonomy:${NAME}'
  variables: # dyn() lets CEL list their fields.
    - {name: now, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
  validations:
    - message: vk may change only pods on the node ${NAME}
      expression: has(oldObject.spec.nodeName) && oldObject.spec.nodeName == '${NAME}'
    - message: vk may change only the tolerations in a pod's spec
      expression: >-
        [variables.now.spec, variables.before.spec].all(each, each.all(field,
        field in ['tolerations'] ||
        (field in variables.now.spec && field in variables.before.spec &&
        variables.now.spec[field] == variables.before.spec[field])))
    # The API server itself changes these two fields with the spec.
    - message: vk may not change a pod's metadata
      expression: >-
        [variables.now.metadata, variables.before.metadata].all(each, each.all(field,
        field in ['generation', 'managedFields'] ||
        (field in variables.now.metadata && field in variables.before.metadata &&
        variables.now.metadata[field] == variables.before.metadata[field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "vk-${NAME}-tolerations"}
spec: {policyName: "vk-${NAME}-tolerations", validationActions: [Deny]}
