{{- $namespaces := include "vk.namespaces" . | fromJson }}
{{- $modes := dict }}
{{- range $namespace, $mode := .Values.place }}
{{- if not (hasKey $namespaces $namespace) }}
{{- fail (printf "place names %s, which is not offloaded. Add it to offload, or take it out." $namespace) }}
{{- end }}
{{- if ne $mode "manual" }}
{{- if eq $namespace "kube-system" }}
{{- fail "place cannot take kube-system, whose pods keep the cluster running. Take it out." }}
{{- end }}
{{- $_ := set $modes $mode (append (get $modes $mode | default list) $namespace) }}
{{- end }}
{{- end }}
{{- if and $modes (eq .Values.side "consumer") }}
{{- $name := include "vk.name" . }}
{{- $fullname := printf "vk-%s-webhook" $name }}
{{- $webhook := dict "Values" .Values "Release" .Release "component" "webhook" "resources" .Values.webhook.resources }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $metadata := dict "name" $fullname "namespace" .Release.Namespace "labels" $labels }}
{{- $ca := required (printf "place needs webhook.caBundle, and a certificate for %s.%s.svc in the TLS Secret %s." $fullname .Release.Namespace $fullname) .Values.webhook.caBundle }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  replicas: {{ int .Values.webhook.replicas }}
  revisionHistoryLimit: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "vk.selector" $webhook | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "vk.selector" $webhook | fromYaml) $labels .Values.podLabels | toYaml | nindent 8 }}
      {{- /* It reads its certificate only at its start, and has no use for vk's access. */}}
      annotations: {{- merge (dict "vk/ca" (sha256sum $ca | trunc 16)) (omit .Values.podAnnotations "vk/access") | toYaml | nindent 8 }}
    spec:
      {{- include "vk.pod" $webhook | nindent 6 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      containers:
        - {{- include "vk.container" $webhook | nindent 10 }}
          args:
            - webhook
            - {{ quote $name }}
            - --keys=/etc/vk/webhook
            - --log-format={{ .Values.logFormat }}
            - --log-level={{ .Values.logLevel }}
          ports:
            - {name: https, containerPort: 10250}
          startupProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: keys, mountPath: /etc/vk/webhook, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: {{ $fullname }}
---
apiVersion: v1
kind: Service
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector: {{- include "vk.selector" $webhook | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{- if gt (int .Values.webhook.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "vk.selector" $webhook | nindent 6 }}
{{- end }}
{{- if .Values.webhook.registered }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: vk-{{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
webhooks:
{{- range $mode, $selected := $modes }}
  - name: {{ $mode }}.{{ $name }}.vk
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 5
    # Without the webhook, a pod of `overflow` can start on a real node, and one of `always` must not.
    failurePolicy: {{ ternary "Fail" "Ignore" (eq $mode "always") }}
    clientConfig:
      caBundle: {{ quote $ca }}
      service: {namespace: {{ quote $.Release.Namespace }}, name: {{ $fullname }}, path: /{{ $mode }}}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $selected }}}
    objectSelector:
      matchExpressions:
        - {key: vk/place, operator: NotIn, values: [manual]}
    matchConditions:
      - name: has-no-node
        expression: "!has(object.spec.nodeName)"
      - name: not-of-a-daemon-set
        expression: >-
          !has(object.metadata.ownerReferences) ||
          !object.metadata.ownerReferences.exists(owner, owner.kind == 'DaemonSet')
{{- end }}
{{- end }}
{{- end }}
