#!/bin/sh
# A simulated machine's hccn_tool: -i CHIP QUERY -g
machine=${0%/*}/../lib64/driver/machine
case $3 in
  -link)
    if [ -e "$machine/link-down/$2" ]; then echo 'link status: DOWN'; else echo 'link status: UP'; fi
    ;;
  -stat) printf 'packet statistics:\nroce_rx_all_pkt_num:4096\nroce_tx_all_pkt_num:4096\n' ;;
  *) exit 1 ;;
esac
