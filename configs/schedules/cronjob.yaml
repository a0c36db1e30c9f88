# Retrains every night in one pod, without KubeRay. docs/kubernetes.md explains each part. It needs:
# - the image that this project's Dockerfile builds, and a volume claim named sweeps;
# - an MLflow server started with --allowed-hosts mlflow:5000, or else it answers 403;
# - if you like, a Secret named sweeps with HF_TOKEN and NOTIFY_URL.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: retrain-intents
spec:
  schedule: "30 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid  # Not every shared file system honours the job's own lock.
  startingDeadlineSeconds: 7200  # A night that was missed does not start in the daytime.
  jobTemplate:
    spec:
      activeDeadlineSeconds: 21600  # A pod that stays pending would hold up every later night.
      backoffLimit: 2  # A retry takes up the sweep where it stopped.
      podFailurePolicy:
        rules:
          - action: Ignore  # An eviction or a preemption uses up no retry.
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          - action: FailJob  # No retry mends bad input, a sweep without a model, or another job's lock.
            onExitCodes: {containerName: retrain, operator: In, values: [2, 3, 75]}
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 45
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - {name: sweeps, persistentVolumeClaim: {claimName: sweeps}}
            - {name: shm, emptyDir: {medium: Memory}}  # The default 64 MB is too little for Ray and data loaders.
          containers:
            - name: retrain
              image: sweep-orchestrator:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              # As `command`, this would replace the image's init process.
              args: [python, -m, orchestrator, retrain, /app/intents.yaml, --json, --set, output_dir=/sweeps]
              env:
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - {name: HF_HOME, value: /sweeps/huggingface}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: sweeps, key: HF_TOKEN, optional: true}}
                - name: NOTIFY_URL
                  valueFrom: {secretKeyRef: {name: sweeps, key: NOTIFY_URL, optional: true}}
              volumeMounts:
                - {name: sweeps, mountPath: /sweeps}
                - {name: shm, mountPath: /dev/shm}
              resources: {limits: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}}
