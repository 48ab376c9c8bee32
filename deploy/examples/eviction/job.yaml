# A Job that starts again on another chip if its own fails. It needs `evict-pods: true`.
#
# WARNING: the program must not exit with 0 when it gets SIGTERM. An eviction would then count as the
# Job's completion, with its work undone.
apiVersion: batch/v1
kind: Job
metadata:
  name: npu-train
spec:
  backoffLimit: 0
  # Without this rule an eviction counts against backoffLimit, and would fail this Job.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      # podFailurePolicy requires it.
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          # A real program would save a checkpoint before it exits.
          command: [sh, -c, "trap 'exit 143' TERM; sleep 600 & wait"]
          resources:
            limits:
              huawei.com/Ascend910: 1
