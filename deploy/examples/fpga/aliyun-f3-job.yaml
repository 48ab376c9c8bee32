# One FPGA, with no privileges. It prints the device's address and node.
apiVersion: batch/v1
kind: Job
metadata:
  name: fpga-job
spec:
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        fpga.k8s.aliyun.com: f3
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -ec, "env | grep ^PCI_DEVICE_; ls /dev/dri/renderD*"]
          resources:
            limits:
              xilinx.com/fpga-aliyun-f3: 1
