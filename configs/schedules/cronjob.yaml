# It needs an image with this project and your config, a volume claim named sweeps, and an MLflow server.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: retrain-intents
spec:
  schedule: "30 2 * * *"
  concurrencyPolicy: Forbid  # not every shared file system honours the job's own lock
  jobTemplate:
    spec:
      backoffLimit: 2  # a retry takes up the sweep where it stopped
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 45
          volumes:
            - {name: sweeps, persistentVolumeClaim: {claimName: sweeps}}
          containers:
            - name: retrain
              image: your-image:tag
              command: [python, -m, orchestrator, retrain, /app/intents.yaml, --json, --set, output_dir=/sweeps]
              env:
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - {name: HF_HOME, value: /sweeps/huggingface}
              volumeMounts:
                - {name: sweeps, mountPath: /sweeps}
              resources: {limits: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}}
