description: Eight Atlas 350 cards, 8 x 950PR in two meshes
family: a950
driver-version: 25.6.0
chip-name: "Ascend950PR"
board-id: 0x1A
mainboard-id: 0x6C
cores: 32
hbm-mb: 131072
readings:
  watts: [195, 460]
  celsius: [48, 69]
  megahertz: [1650, 1650]
  volts: 0.72
  idle-memory-mb: 5600
chips:
  - { physical: 0, pci-bus: 0x11, numa-node: 0 }
  - { physical: 1, pci-bus: 0x21, numa-node: 0 }
  - { physical: 2, pci-bus: 0x31, numa-node: 0 }
  - { physical: 3, pci-bus: 0x41, numa-node: 0 }
  - { physical: 4, pci-bus: 0x51, numa-node: 1 }
  - { physical: 5, pci-bus: 0x61, numa-node: 1 }
  - { physical: 6, pci-bus: 0x71, numa-node: 1 }
  - { physical: 7, pci-bus: 0x81, numa-node: 1 }
