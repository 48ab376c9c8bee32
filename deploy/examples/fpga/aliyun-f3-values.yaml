# Helm values for Alibaba Cloud F3 nodes; see docs/reference/pci.md.
settings:
  pci:
    - resource: xilinx.com/fpga-aliyun-f3
      # Not confirmed on an F3: compare with `lspci -nnk` there. Keep the quotes, or Helm reads numbers.
      vendor: "10ee"
      device: "6a90"
      driver: xocl
      labels:
        fpga.k8s.aliyun.com: f3
      nodes:
        - drm/renderD*
      # For images that have no runtime of their own:
      # mounts:
      #   - /opt/xilinx/xrt
