description: Four Atlas 300I A2 cards, 4 x 910B4
family: a910b
driver-version: 24.1.0
chip-name: "910B4"
board-id: 0x28
cores: 20
hbm-mb: 32768
readings:
  watts: [85, 300]
  celsius: [34, 60]
  megahertz: [800, 1650]
  volts: 0.85
  idle-memory-mb: 2950
chips:
  - { physical: 0, card: 1, pci-bus: 0x01, numa-node: 0 }
  - { physical: 1, card: 2, pci-bus: 0x02, numa-node: 0 }
  - { physical: 2, card: 5, pci-bus: 0x81, numa-node: 1 }
  - { physical: 3, card: 6, pci-bus: 0x82, numa-node: 1 }
