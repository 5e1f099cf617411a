# It saves nothing to disk. After a restart the workers fill the index again, but clients' stored
# responses, files and batches are gone.
apiVersion: apps/v1
kind: Deployment
metadata: { name: redis }
spec:
  strategy: { type: Recreate } # two at once would each list half of the workers
  selector:
    matchLabels: { app: baton-redis }
  template:
    metadata:
      labels: { app: baton-redis }
    spec:
      containers:
        - name: redis
          image: redis:7-alpine
          # The password goes in on stdin, as anyone can read a command line. Where the image has
          # docker-entrypoint.sh, that drops root.
          args:
            - sh
            - -ec
            - |
              test -s /redis/password
              exec `command -v docker-entrypoint.sh` redis-server - --save '' --appendonly no <<END
              requirepass "`cat /redis/password`"
              END
          volumeMounts:
            - { name: redis, mountPath: /redis }
          readinessProbe:
            tcpSocket: { port: 6379 }
      volumes:
        - name: redis
          secret: { secretName: baton, items: [{ key: REDIS_PASSWORD, path: password }] }
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  selector: { app: baton-redis }
  ports: [{ port: 6379 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: redis }
spec:
  podSelector:
    matchLabels: { app: baton-redis }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: baton }
