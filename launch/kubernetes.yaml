# Trains on two nodes of a Kubernetes cluster (1.31 or later): kubectl apply -f launch/kubernetes.yaml
# Set the image, the volume claim, the requests and the arguments.
# The image needs this library, and launch/ in /opt/ssm-megatron.
apiVersion: v1
kind: Service
metadata:
  name: ssm-megatron
spec:
  clusterIP: None  # gives each pod the name JOB-INDEX.SERVICE
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: ssm-megatron
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ssm-megatron
spec:
  completionMode: Indexed
  completions: 2  # this, parallelism and NNODES are the number of nodes
  parallelism: 2
  backoffLimit: 20  # one failure of the job counts once for each pod
  podReplacementPolicy: Failed  # a pod that is still saving is not yet replaced
  podFailurePolicy:
    rules:
      - action: FailJob  # a mistake, which another attempt would repeat
        onExitCodes: {containerName: train, operator: In, values: [2]}
      - action: Ignore  # saved and stopped early: start again, without counting it
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: Ignore  # evicted or preempted
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      subdomain: ssm-megatron
      restartPolicy: Never
      terminationGracePeriodSeconds: 600  # a step and a save must fit in this
      containers:
        - name: train
          image: example.com/ssm-megatron:0.1.0
          command: [/opt/ssm-megatron/launch/kubernetes.sh]
          args: [mamba2-2.7b, data.path=/shared/corpus, output=/shared/runs/mamba2-2.7b]
          env:
            - {name: NNODES, value: "2"}
            - {name: MASTER_ADDR, value: ssm-megatron-0.ssm-megatron}
            - {name: XDG_CACHE_HOME, value: /shared/cache}
            - {name: SAVE_MINUTES, value: "30"}  # a node that shuts down may not grant the grace period
          resources:
            requests: {cpu: 32, memory: 256Gi}  # a pod that asks for no memory is the first to be evicted
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}  # ReadWriteMany
        - name: memory  # NCCL needs more shared memory than a container gets
          emptyDir: {medium: Memory}
