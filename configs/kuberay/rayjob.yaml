# One sweep, on a Ray cluster that lives for this job. docs/kubernetes.md explains each part. It needs:
# - the KubeRay operator, and the image that this project's Dockerfile builds;
# - a ReadWriteMany volume claim named sweeps;
# - an MLflow server started with --allowed-hosts mlflow:5000, or else it answers 403;
# - if you like, a Secret named sweeps with HF_TOKEN and NOTIFY_URL.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  # start-stop-daemon only notes the driver's process id, for the head's preStop hook.
  # With --resume a retry goes on where the last attempt stopped. It never repeats a sweep that has ended,
  # so give a new sweep a new name or output_dir.
  entrypoint: >-
    /sbin/start-stop-daemon --start --make-pidfile --pidfile /tmp/driver.pid --chdir /app
    --startas /usr/local/bin/python --
    -m orchestrator sweep /app/intents.yaml --resume --set output_dir=/sweeps --set resources.gpus=1
  backoffLimit: 2  # KubeRay retries every exit status but 0, each time on a new cluster.
  activeDeadlineSeconds: 21600  # It also ends a job whose GPU nodes never come.
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: &image sweep-orchestrator:0.1.0
          securityContext: &unprivileged {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources: {requests: {cpu: 500m, memory: 256Mi}, limits: {cpu: 1, memory: 1Gi}}
  rayClusterSpec:
    rayVersion: "2.61.0"  # It must be the image's, which constraints.txt sets.
    authOptions: {mode: token}  # The operator makes the token, uses it, and gives it to every container.
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}  # No trial runs on the head.
      template:
        spec:
          securityContext: *user
          terminationGracePeriodSeconds: 75  # The hook takes up to 35, and then Ray drains for up to 30.
          volumes: &volumes [{name: sweeps, persistentVolumeClaim: {claimName: sweeps}}]
          containers:
            - name: head
              image: *image
              securityContext: *unprivileged
              env:
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "35"}  # `ray job stop` would kill after 3.
                - &cache {name: HF_HOME, value: /sweeps/huggingface}
                - &hub_token
                  name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: sweeps, key: HF_TOKEN, optional: true}}
                - name: NOTIFY_URL
                  valueFrom: {secretKeyRef: {name: sweeps, key: NOTIFY_URL, optional: true}}
              # The pod's SIGTERM goes to Ray, and never reaches the driver. `ray job stop` would not do,
              # because KubeRay takes a stopped job for a complete one.
              lifecycle:
                preStop:
                  exec:
                    command: [/sbin/start-stop-daemon, --stop, --oknodo, --pidfile, /tmp/driver.pid, --retry, TERM/35]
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
            securityContext: *user
            terminationGracePeriodSeconds: 45  # Ray drains for up to 30, in which the trials can save.
            volumes: *volumes  # KubeRay adds /dev/shm.
            containers:
              - name: worker
                image: *image
                securityContext: *unprivileged
                env: [*cache, *hub_token]
                volumeMounts: *mounts
                resources: {limits: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}}
