description: Atlas 200T A2 Box16, 16 x 910B2C in two meshes
family: a910b
driver-version: 24.1.0
chip-name: "910B2C"
board-id: 0x51
cores: 24
hbm-mb: 65536
roce: true
readings:
  watts: [92, 424]
  celsius: [36, 66]
  megahertz: [800, 1800]
  volts: 0.85
  idle-memory-mb: 3300
chips:
  - { physical: 0, card: 0, pci-bus: 0x18, numa-node: 0, reset-group: 0 }
  - { physical: 1, card: 1, pci-bus: 0x34, numa-node: 0, reset-group: 0 }
  - { physical: 2, card: 2, pci-bus: 0x50, numa-node: 0, reset-group: 0 }
  - { physical: 3, card: 3, pci-bus: 0x6C, numa-node: 0, reset-group: 0 }
  - { physical: 4, card: 4, pci-bus: 0x88, numa-node: 1, reset-group: 0 }
  - { physical: 5, card: 5, pci-bus: 0xA4, numa-node: 1, reset-group: 0 }
  - { physical: 6, card: 6, pci-bus: 0xC0, numa-node: 1, reset-group: 0 }
  - { physical: 7, card: 7, pci-bus: 0xDC, numa-node: 1, reset-group: 0 }
  - { physical: 8, card: 8, pci-bus: 0x19, numa-node: 0, reset-group: 0 }
  - { physical: 9, card: 9, pci-bus: 0x35, numa-node: 0, reset-group: 0 }
  - { physical: 10, card: 10, pci-bus: 0x51, numa-node: 0, reset-group: 0 }
  - { physical: 11, card: 11, pci-bus: 0x6D, numa-node: 0, reset-group: 0 }
  - { physical: 12, card: 12, pci-bus: 0x89, numa-node: 1, reset-group: 0 }
  - { physical: 13, card: 13, pci-bus: 0xA5, numa-node: 1, reset-group: 0 }
  - { physical: 14, card: 14, pci-bus: 0xC1, numa-node: 1, reset-group: 0 }
  - { physical: 15, card: 15, pci-bus: 0xDD, numa-node: 1, reset-group: 0 }
