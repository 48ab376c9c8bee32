description: Two Atlas 300I cards, 8 x 310
family: a310
driver-version: 24.1.0
chip-name: "310"
board-id: 0xC8
product: Atlas 300I Model 3000
ddr-mb: 7759
readings:
  watts: [12.8, 16]
  celsius: [53, 68]
  megahertz: [680, 680]
  volts: 0.8
  idle-memory-mb: 580
chips:
  - { physical: 0, card: 1, pci-bus: 0x03, numa-node: 0, reset-group: 0 }
  - { physical: 1, card: 1, pci-bus: 0x04, numa-node: 0, reset-group: 0 }
  - { physical: 2, card: 1, pci-bus: 0x05, numa-node: 0, reset-group: 0 }
  - { physical: 3, card: 1, pci-bus: 0x06, numa-node: 0, reset-group: 0 }
  - { physical: 4, card: 6, pci-bus: 0x83, numa-node: 1, reset-group: 1 }
  - { physical: 5, card: 6, pci-bus: 0x84, numa-node: 1, reset-group: 1 }
  - { physical: 6, card: 6, pci-bus: 0x85, numa-node: 1, reset-group: 1 }
  - { physical: 7, card: 6, pci-bus: 0x86, numa-node: 1, reset-group: 1 }
