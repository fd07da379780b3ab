# A published chart names its own image here. In a checkout, build one from vk's Dockerfile.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: registry}]

# Nodes that match any of these are served, unless they are a real agent's or vk's own.
selectors: [liqo.io/type=virtual-node]

# As the flags of `vk liqo run`.
certificateLifetime: 86400  # Seconds.
distro: ""
supervisors: []
supervisorTlsName: ""
logFormat: text
logLevel: info

# A second replica takes the dials when the first one's host is lost.
replicas: 1
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}
env: []
