description: One node of an Atlas 950 SuperPoD, 8 x 950DT
family: a950
driver-version: 25.6.0
chip-name: "Ascend950DT"
board-id: 0x28
mainboard-id: 0x03
cores: 32
hbm-mb: 131072
super-pod: { id: 3, size: 64, server-index: 1, kind: 1 }
readings:
  watts: [195, 460]
  celsius: [48, 69]
  megahertz: [1650, 1650]
  volts: 0.72
  idle-memory-mb: 5600
chips:
  - { physical: 0 }
  - { physical: 1 }
  - { physical: 2 }
  - { physical: 3 }
  - { physical: 4 }
  - { physical: 5 }
  - { physical: 6 }
  - { physical: 7 }
