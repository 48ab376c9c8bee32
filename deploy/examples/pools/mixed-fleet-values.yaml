# Values for the chart: helm install npu-agent deploy/helm/npu-agent -n kube-system -f THIS_FILE

# For the nodes in no pool, here the 910B servers. Each pool starts from these too.
settings:
  volcano: true

pools:
  # kubectl label node NODE example.com/npu-pool=inference
  inference:
    nodeSelector: {example.com/npu-pool: inference}
    settings:
      volcano: false
      share-count: 4

  # 910B servers that try hot reset and a stricter policy first.
  canary:
    nodeSelector: {example.com/npu-pool: canary}
    settings:
      hot-reset: true
      policy:
        levels:
          "80E01801": SeparateNPU
