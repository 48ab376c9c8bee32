description: Two Atlas 300T A2 cards, 2 x 910B3
family: a910b
driver-version: 24.1.0
chip-name: "910B3"
board-id: 0x12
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
  - { physical: 0, card: 2, pci-bus: 0x01, numa-node: 0 }
  - { physical: 1, card: 5, pci-bus: 0x81, numa-node: 1 }
