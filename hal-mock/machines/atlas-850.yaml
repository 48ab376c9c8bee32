# Logical ids, which name the device nodes on 950, differ from physical ones.
description: Atlas 850, 8 x 950DT in one mesh
family: a950
driver-version: 25.6.0
chip-name: "Ascend950DT"
board-id: 0x08
mainboard-id: 0x21
cores: 32
hbm-mb: 131072
super-pod: { id: 3, size: 8, server-index: 1, kind: 0 }
readings:
  watts: [195, 460]
  celsius: [48, 69]
  megahertz: [1650, 1650]
  volts: 0.72
  idle-memory-mb: 5600
chips:
  - { physical: 4 }
  - { physical: 5 }
  - { physical: 6 }
  - { physical: 7 }
  - { physical: 0 }
  - { physical: 1 }
  - { physical: 2 }
  - { physical: 3 }
