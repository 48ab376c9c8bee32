# Generated from helm/npu-agent by `UPDATE_DOCS=1 cargo test --test cluster generated`.
---
# A whole chip, or with a template in the claim's parameters, a vNPU that is made on it.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: npu.huawei.com
  annotations:
    # The vendor's DRA driver uses a class of this name too. Do not delete it while that runs.
    helm.sh/resource-policy: keep
spec:
  selectors:
    - cel:
        expression: device.driver == "npu.huawei.com" && device.attributes["npu.huawei.com"].type == "chip"
---
# A vNPU that an administrator has made.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: vnpu.huawei.com
  annotations:
    # Another release of this chart may use it too.
    helm.sh/resource-policy: keep
spec:
  selectors:
    - cel:
        expression: device.driver == "npu.huawei.com" && device.attributes["npu.huawei.com"].type == "vnpu"
