description: Atlas 800I A2, 8 x 910B4 without HCCS
family: a910b
driver-version: 24.1.0
chip-name: "910B4"
board-id: 0x3C
cores: 20
hbm-mb: 32768
roce: true
readings:
  watts: [85, 300]
  celsius: [34, 60]
  megahertz: [800, 1650]
  volts: 0.85
  idle-memory-mb: 2950
chips:
  - { physical: 0, card: 0, pci-bus: 0xC1, numa-node: 6 }
  - { physical: 1, card: 1, pci-bus: 0x01, numa-node: 0 }
  - { physical: 2, card: 2, pci-bus: 0xC2, numa-node: 6 }
  - { physical: 3, card: 3, pci-bus: 0x02, numa-node: 0 }
  - { physical: 4, card: 4, pci-bus: 0x81, numa-node: 4 }
  - { physical: 5, card: 5, pci-bus: 0x41, numa-node: 2 }
  - { physical: 6, card: 6, pci-bus: 0x82, numa-node: 4 }
  - { physical: 7, card: 7, pci-bus: 0x42, numa-node: 2 }
