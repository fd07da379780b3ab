# The flag of `vk run` that each value becomes, and that flag's default. templates/_pod.tpl reads it.
# What follows is generated from vk/config.py by `python -m vk.install.chart_files`.
- {"flag": "server", "path": ["server"], "kind": "scalar", "default": null}
- {"flag": "node-ip", "path": ["nodeIp"], "kind": "scalar", "default": null}
- {"flag": "node-label", "path": ["nodeLabels"], "kind": "map", "default": {}}
- {"flag": "distro", "path": ["distro"], "kind": "scalar", "default": null}
- {"flag": "supervisor", "path": ["supervisors"], "kind": "list", "default": []}
- {"flag": "supervisor-tls-name", "path": ["supervisorTlsName"], "kind": "scalar", "default": null}
- {"flag": "resource", "path": ["capacity"], "kind": "map", "default": {}}
- {"flag": "remote-node-selector", "path": ["remote", "nodeSelector"], "kind": "map", "default": {}}
- {"flag": "remote-toleration", "path": ["remote", "tolerations"], "kind": "tolerations", "default": []}
- {"flag": "remote-runtime-class", "path": ["remote", "runtimeClass"], "kind": "scalar", "default": null}
- {"flag": "routed-pod-network", "path": ["routedPodNetwork"], "kind": "switch", "default": false}
- {"flag": "pod-api-server", "path": ["podApiServer"], "kind": "scalar", "default": null}
- {"flag": "autonomy", "path": ["autonomy"], "kind": "switch", "default": false}
- {"flag": "approve-serving", "path": ["approveServing"], "kind": "switch", "default": true}
- {"flag": "certificate-lifetime", "path": ["certificateLifetime"], "kind": "scalar", "default": 2592000}
- {"flag": "linger", "path": ["lingerSeconds"], "kind": "scalar", "default": 0}
- {"flag": "log-format", "path": ["logFormat"], "kind": "scalar", "default": "text"}
- {"flag": "log-level", "path": ["logLevel"], "kind": "scalar", "default": "info"}
