# A bare 910B is a first-generation chip.
description: Two Atlas 300T cards, 2 x 910A
family: a910a
driver-version: 24.1.0
chip-name: "910B"
board-id: 0x01
cores: 30
hbm-mb: 32768
ddr-mb: 13553
roce: true
readings:
  watts: [70, 250]
  celsius: [37, 78]
  megahertz: [1000, 1000]
  volts: 0.85
  idle-memory-mb: 1200
chips:
  - { physical: 0, card: 1, pci-bus: 0x3B, numa-node: 0 }
  - { physical: 1, card: 4, pci-bus: 0xAF, numa-node: 1 }
