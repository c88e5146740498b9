# KubeRay 1.6 or later: one sweep on two pods of two GPUs. Build clusters/Dockerfile, fill in IMAGE, and
# `kubectl apply -f` this file. The results stay in the volume claim after the pods have gone.
# This file has never been launched. See "What has run where" in docs/clusters.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raydp-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydp-sweep
spec:
  entrypoint: raydp sweep /raydp/jobs/resnet18.yaml
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP  # the operator needs the dashboard; nothing outside the cluster reaches it
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: IMAGE
              env:
                - {name: RAYDP_HOME, value: /results}
              resources:
                limits: {cpu: "2", memory: 12Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: results, persistentVolumeClaim: {claimName: raydp-results}}
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: IMAGE
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "2"}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
