# A sweep on a Ray cluster that lives for the one job. It needs:
# - the KubeRay operator;
# - an image with this project installed and your config at /app/sweep.yaml;
# - a ReadWriteMany volume claim named sweeps, and an MLflow server;
# - a token: kubectl create secret generic ray-token --from-literal=RAY_AUTH_TOKEN=$(openssl rand -hex 32)
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  # --resume starts a sweep if there is none, so a retried job goes on where the last one stopped.
  entrypoint: >-
    python -m orchestrator sweep /app/sweep.yaml --resume
    --set output_dir=/sweeps --set resources.gpus=1 --set mlflow.tracking_uri=http://mlflow:5000
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image your-image:tag
          env: &env [{name: RAY_AUTH_MODE, value: token}]
          envFrom: &token [{secretRef: {name: ray-token}}]
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # no trials on the head
      template:
        spec:
          volumes: &volumes [{name: sweeps, persistentVolumeClaim: {claimName: sweeps}}]
          containers:
            - name: head
              image: *image
              env: *env
              envFrom: *token
              volumeMounts: &mounts [{name: sweeps, mountPath: /sweeps}]
              resources: {limits: {cpu: 2, memory: 8Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *token
                volumeMounts: *mounts
                resources: {limits: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}}
