description: Atlas 900 A3, 8 cards of 2 dies
family: a3
driver-version: 24.1.0
chip-name: "Ascend910"
board-id: 0xB1
mainboard-id: 0x18
cores: 24
hbm-mb: 65536
super-pod: { id: 3, size: 384, server-index: 1, kind: 0 }
roce: true
readings:
  watts: [170, 400]
  celsius: [32, 49]
  megahertz: [800, 1850]
  volts: 0.85
  idle-memory-mb: 3200
chips:
  - { physical: 0, card: 0, pci-bus: 0x9D, reset-group: 0 }
  - { physical: 1, card: 0, pci-bus: 0x9F, reset-group: 0 }
  - { physical: 2, card: 1, pci-bus: 0x99, reset-group: 1 }
  - { physical: 3, card: 1, pci-bus: 0x9B, reset-group: 1 }
  - { physical: 4, card: 2, pci-bus: 0x95, reset-group: 2 }
  - { physical: 5, card: 2, pci-bus: 0x97, reset-group: 2 }
  - { physical: 6, card: 3, pci-bus: 0x91, reset-group: 3 }
  - { physical: 7, card: 3, pci-bus: 0x93, reset-group: 3 }
  - { physical: 8, card: 4, pci-bus: 0x8D, reset-group: 0 }
  - { physical: 9, card: 4, pci-bus: 0x8F, reset-group: 0 }
  - { physical: 10, card: 5, pci-bus: 0x89, reset-group: 1 }
  - { physical: 11, card: 5, pci-bus: 0x8B, reset-group: 1 }
  - { physical: 12, card: 6, pci-bus: 0x85, reset-group: 2 }
  - { physical: 13, card: 6, pci-bus: 0x87, reset-group: 2 }
  - { physical: 14, card: 7, pci-bus: 0x81, reset-group: 3 }
  - { physical: 15, card: 7, pci-bus: 0x83, reset-group: 3 }
