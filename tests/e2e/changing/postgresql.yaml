# PostgreSQL with a primary and two streaming standbys, as for any cluster: no class, no node.
apiVersion: v1
kind: Service
metadata: {name: db}
spec:
  clusterIP: None
  selector: {app: db}
  ports: [{name: sql, port: 5432}]
---
apiVersion: v1
kind: Service
metadata: {name: primary}
spec:
  selector: {statefulset.kubernetes.io/pod-name: db-0}
  ports: [{name: sql, port: 5432}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: db}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: db}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: db}
data:
  start: |
    if [ ! -e "$PGDATA/PG_VERSION" ] && [ "$POD" = db-0 ]; then
      initdb --username=postgres --auth=trust --no-locale
      echo 'host all,replication all all trust' >>"$PGDATA/pg_hba.conf"
    fi
    until [ -e "$PGDATA/PG_VERSION" ]; do
      pg_basebackup --host="db-0.db.$NAMESPACE.svc.cluster.local" --username=postgres \
        --pgdata="$PGDATA" --write-recovery-conf --checkpoint=fast || sleep 1
    done
    exec start-postgres -c synchronous_standby_names='ANY 1 (*)' -c wal_keep_size=64MB \
      -c wal_retrieve_retry_interval=1s
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  replicas: 3
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      securityContext: {runAsUser: 999, fsGroup: 999}
      terminationGracePeriodSeconds: 5
      containers:
        - name: main
          image: app:lab
          command: [sh, -e, /scripts/start]
          env:
            - {name: PGDATA, value: /data/postgres}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          readinessProbe:
            exec: {command: [pg_isready, --username=postgres]}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scripts, mountPath: /scripts}
      volumes: [{name: scripts, configMap: {name: db}}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
