{{- $v := .Values -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hook.labels" . | nindent 4 }}
spec:
  replicas: {{ int $v.replicas }}
  revisionHistoryLimit: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "hook.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "hook.labels" . | fromYaml) $v.podLabels | toJson }}
      annotations: {{ toJson $v.podAnnotations }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true  # The image names the user. OpenShift refuses a fixed one here.
        seccompProfile: {type: RuntimeDefault}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $v $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      affinity:
        # Never on a virtual node, which would hand its token to another cluster.
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: liqo.io/type, operator: NotIn, values: [virtual-node]}
                  - {key: vk/virtual-node, operator: DoesNotExist}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
                  - {key: kubernetes.io/os, operator: NotIn, values: [windows]}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {vk/hook: liqo}
      containers:
        - name: hook
          image: {{ required "image is needed, since this chart is not a published one. Build one from vk's Dockerfile and push it." $v.image | quote }}
          imagePullPolicy: {{ $v.imagePullPolicy }}
          args:
            - liqo
            - run
            - --metrics-port=9090
            - --certificate-lifetime={{ int $v.certificateLifetime }}
            - --log-format={{ $v.logFormat }}
            - --log-level={{ $v.logLevel }}
            {{- range $v.selectors }}
            - {{ printf "--selector=%s" . | quote }}
            {{- end }}
            {{- range $v.supervisors }}
            - {{ printf "--supervisor=%s" . | quote }}
            {{- end }}
            {{- with $v.supervisorTlsName }}
            - {{ printf "--supervisor-tls-name=%s" . | quote }}
            {{- end }}
            {{- with $v.distro }}
            - --distro={{ . }}
            {{- end }}
          env:
            # The pod owns its Lease, so the Lease is deleted with it.
            - name: VK_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: VK_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- range $v.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9090}
          resources: {{ toJson $v.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
