description: Atlas 800 (9000), 8 x 910A in two rings
family: a910a
driver-version: 24.1.0
chip-name: "910ProB"
board-id: 0x02
cores: 32
hbm-mb: 32768
ddr-mb: 15039
roce: true
readings:
  watts: [70, 250]
  celsius: [37, 78]
  megahertz: [1000, 1000]
  volts: 0.85
  idle-memory-mb: 1200
chips:
  - { physical: 0, card: 0, pci-bus: 0xC1, numa-node: 6, reset-group: 0 }
  - { physical: 1, card: 1, pci-bus: 0x81, numa-node: 4, reset-group: 0 }
  - { physical: 2, card: 2, pci-bus: 0x41, numa-node: 2, reset-group: 0 }
  - { physical: 3, card: 3, pci-bus: 0x01, numa-node: 0, reset-group: 0 }
  - { physical: 4, card: 4, pci-bus: 0xC2, numa-node: 6, reset-group: 1 }
  - { physical: 5, card: 5, pci-bus: 0x82, numa-node: 4, reset-group: 1 }
  - { physical: 6, card: 6, pci-bus: 0x42, numa-node: 2, reset-group: 1 }
  - { physical: 7, card: 7, pci-bus: 0x02, numa-node: 0, reset-group: 1 }
