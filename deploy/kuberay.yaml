# A RayCluster for the KubeRay operator, with `disagg serve` beside its head.
# Build the image from deploy/Dockerfile, put its name below, and make the secrets first:
#   kubectl create secret generic disagg \
#     --from-literal=RAY_AUTH_TOKEN=$(openssl rand -hex 32) --from-literal=DISAGG_API_KEY=...
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: disagg
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0", disable-usage-stats: "true"}
    template:
      metadata:
        labels: {app: disagg}
      spec:
        terminationGracePeriodSeconds: 45
        # The server is a Ray driver, so it needs the head's sockets and must see its processes.
        shareProcessNamespace: true
        volumes:
          - {name: ray-tmp, emptyDir: {}}
        containers:
          - name: ray-head
            image: disagg
            # Not envFrom, which the operator may not copy into the workers' init container.
            env: &token
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: disagg, key: RAY_AUTH_TOKEN}}
            volumeMounts: [{name: ray-tmp, mountPath: /tmp/ray}]
            resources:
              limits: {cpu: "2", memory: 4Gi}
          # It exits with one line until the workers have joined, and Kubernetes starts it again.
          - name: server
            image: disagg
            command: [disagg, serve, -c, deploy/configs/pair.yaml]
            args: [--host, 0.0.0.0, --ray-address, auto]
            env: [{name: RAY_AUTH_MODE, value: token}]
            envFrom: [{secretRef: {name: disagg}}]
            volumeMounts: [{name: ray-tmp, mountPath: /tmp/ray}]
            ports: [{name: http, containerPort: 8000}]
            readinessProbe:
              httpGet: {path: /health, port: http}
            resources:
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: disagg
              env: *token
              resources:
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: disagg
spec:
  selector: {app: disagg}
  ports: [{name: http, port: 8000, targetPort: http}]
