#!/bin/sh
# A simulated machine's hccn_tool: -i CHIP QUERY -g or, on a 950, -g QUERY -i CHIP [-u DIE -p PORT]
machine=${0%/*}/../lib64/driver/machine
rule=+--------+
rates() { printf 'Bandwidth TX: %s MB/sec\nBandwidth RX: %s MB/sec\n' "$1" "$2"; }
status() { if grep -qs "^$1 $2 " "$machine/ports"; then echo DOWN; else echo UP; fi; }
# Prints an answer that depends on the machine's state, without starting another process.
show() { while IFS= read -r line; do printf '%s\n' "$line"; done <"$machine/tool-output/$1"; }
# A bond is named after its chip's slot, which in a simulated machine is the physical id.
bond() {
  while read -r logical physical _; do
    if [ "$logical" = "$1" ]; then echo "bond$physical"; fi
  done <"$machine/chips"
}

if [ "$1" = -g ]; then
  case $2 in
    -dev_info)
      printf '%s\n' $rule '| UdieID | PortID | Speed | PortType | Link Status | Media Type |' $rule \
        "| 0 | 4 | 200 | ETH | $(status "$4" 0/4) | Electrical |" \
        "| 0 | 5 | 200 | ETH | $(status "$4" 0/5) | Electrical |" \
        "| 1 | 8 | 400 | UB | $(status "$4" 1/8) | Optical |" $rule
      printf '%s\n' $rule '| Interface Name | IP Address | Netmask | Bond Mode | Slaves |' $rule \
        "| $(bond "$4") | NA | NA | 802.3ad | eth0 |" '| | | | | eth1 |' $rule
      ;;
    -port_info)
      if grep -qs "^$4 $6/$8 Unused" "$machine/ports"; then enabled=off; else enabled=on; fi
      echo "port_enable : $enabled"
      ;;
    -speed)
      case $8 in 4) speed='200 G' ;; 8) speed='400 G' ;; *) speed=NA ;; esac
      printf '%s\n' $rule '| Device | UdieID | PortID | Speed |' $rule "| $4 | $6 | $8 | $speed |" $rule
      ;;
    -bandwidth)
      if [ "$5" = -d ]; then
        if [ "$6" != "$(bond "$4")" ]; then
          echo "$6 is not this chip's bond, which is $(bond "$4")" >&2
          exit 1
        fi
        # By default each of the two members is measured for a second.
        [ "$7" = -time ] || sleep 2
        echo '[dev_name: eth0] get bandwidth result' && rates 40.50 41.50
        echo '[dev_name: eth1] get bandwidth result' && rates 0.00 0.00
      else
        rates 80.50 81.50
      fi
      ;;
    -optical) show "$4-optical" ;;
    -bit_err)
      if [ "$6/$8" = 1/8 ]; then
        show "$4-bit_err"
      else
        printf 'port_id: 0x%x\nst_fec_decoding_fail_num: 0x0\nst_fec_err_bit_num: 0x0\n' "$8"
      fi
      ;;
    -stat) printf 'is_uboe_port : 0\ncrc_error_sum : 7\n' ;;
    *) exit 1 ;;
  esac
  exit
fi

if [ -e "$machine/link-down/$2" ]; then link=DOWN speed='Unknown!'; else link=UP speed=200000; fi
case $3 in
  -ip)
    while read -r _ physical address; do
      if [ "$physical" = "$2" ]; then printf 'ipaddr:%s\nnetmask:255.255.255.0\n' "$address"; fi
    done <"$machine/chips"
    ;;
  -link) echo "link status: $link" ;;
  -speed) echo "Speed: $speed Mb/s" ;;
  -link_stat | -optical) show "$2$3" ;;
  -bandwidth) rates 12.50 13.50 ;;
  -stat)
    printf 'packet statistics:\nroce_rx_all_pkt_num:4096\nroce_tx_all_pkt_num:4096\n'
    count=0
    for name in mac_rx_mac_pause_num mac_rx_pfc_pkt_num mac_rx_bad_pkt_num mac_rx_bad_oct_num \
      roce_rx_err_pkt_num roce_rx_cnp_pkt_num mac_tx_mac_pause_num mac_tx_pfc_pkt_num \
      mac_tx_bad_pkt_num mac_tx_bad_oct_num roce_tx_err_pkt_num roce_tx_cnp_pkt_num \
      roce_new_pkt_rty_num roce_unexpected_ack_num roce_out_of_order_num \
      roce_verification_err_num roce_qp_status_err_num roce_ecn_db_num \
      mac_rx_fcs_err_pkt_num; do
      echo "$name:$((count += 1))"
    done
    ;;
  *) exit 1 ;;
esac
