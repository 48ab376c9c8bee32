description: Atlas 800T A2, 8 x 910B3 in one mesh
family: a910b
driver-version: 24.1.0
chip-name: "910B3"
board-id: 0x32
mainboard-id: 0x00
cores: 20
hbm-mb: 65536
roce: true
readings:
  watts: [92, 424]
  celsius: [36, 66]
  megahertz: [800, 1800]
  volts: 0.85
  idle-memory-mb: 3300
chips:
  - { physical: 0, card: 0, pci-bus: 0xC1, numa-node: 6, reset-group: 0 }
  - { physical: 1, card: 1, pci-bus: 0xC2, numa-node: 6, reset-group: 0 }
  - { physical: 2, card: 2, pci-bus: 0x81, numa-node: 4, reset-group: 0 }
  - { physical: 3, card: 3, pci-bus: 0x82, numa-node: 4, reset-group: 0 }
  - { physical: 4, card: 4, pci-bus: 0x01, numa-node: 0, reset-group: 0 }
  - { physical: 5, card: 5, pci-bus: 0x02, numa-node: 0, reset-group: 0 }
  - { physical: 6, card: 6, pci-bus: 0x41, numa-node: 2, reset-group: 0 }
  - { physical: 7, card: 7, pci-bus: 0x42, numa-node: 2, reset-group: 0 }
