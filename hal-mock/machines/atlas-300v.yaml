description: Two Atlas 300V cards, 2 x 310P3
family: a310p
driver-version: 24.1.0
chip-name: "310P3"
board-id: 0x6E
product: Atlas 300V
cores: 8
ddr-mb: 44250
readings:
  watts: [24, 70]
  celsius: [38, 66]
  megahertz: [1080, 1080]
  volts: 0.8
  idle-memory-mb: 1500
chips:
  - { physical: 0, card: 2, pci-bus: 0x01, numa-node: 0 }
  - { physical: 1, card: 6, pci-bus: 0x81, numa-node: 1 }
