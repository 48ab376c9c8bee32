apiVersion: v2
name: npu-agent
description: "Node agent for Huawei Ascend NPUs: device plugin, health and metrics"
version: 0.1.0
appVersion: 0.1.0
annotations:
  licenses: Apache-2.0
