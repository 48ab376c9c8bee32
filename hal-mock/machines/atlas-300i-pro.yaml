# Card ids are sparse, and gaps make logical ids differ from physical ones.
description: Four Atlas 300I Pro cards, 4 x 310P3
family: a310p
driver-version: 24.1.0
chip-name: "310P3"
board-id: 0x64
product: Atlas 300I Pro
cores: 8
ddr-mb: 21527
readings:
  watts: [24, 70]
  celsius: [38, 66]
  megahertz: [1080, 1080]
  volts: 0.8
  idle-memory-mb: 1500
chips:
  - { physical: 0, card: 1, pci-bus: 0x01, numa-node: 0 }
  - { physical: 2, card: 2, pci-bus: 0x02, numa-node: 0 }
  - { physical: 3, card: 6, pci-bus: 0x81, numa-node: 1 }
  - { physical: 5, card: 7, pci-bus: 0x82, numa-node: 1 }
