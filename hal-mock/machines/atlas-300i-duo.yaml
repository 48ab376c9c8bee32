description: Three Atlas 300I Duo cards, 6 x 310P3
family: a310p
driver-version: 24.1.0
chip-name: "310P3"
board-id: 0x97
product: Atlas 300I Duo
cores: 8
ddr-mb: 44280
readings:
  watts: [42, 150]
  celsius: [38, 66]
  megahertz: [1080, 1080]
  volts: 0.8
  idle-memory-mb: 1500
chips:
  - { physical: 0, card: 7, pci-bus: 0x01, numa-node: 0, reset-group: 0 }
  - { physical: 1, card: 7, pci-bus: 0x01, numa-node: 0, reset-group: 0 }
  - { physical: 2, card: 224, pci-bus: 0x41, numa-node: 0, reset-group: 1 }
  - { physical: 3, card: 224, pci-bus: 0x41, numa-node: 0, reset-group: 1 }
  - { physical: 4, card: 1536, pci-bus: 0x81, numa-node: 1, reset-group: 2 }
  - { physical: 5, card: 1536, pci-bus: 0x81, numa-node: 1, reset-group: 2 }
