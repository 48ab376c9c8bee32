//! What the vendor's tools are asked. Every query only reads.
//!
//! The order of the arguments is the one that ascend-fd's patterns expect.

use npu_hal::Device;

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    NpuSmi,
    HccnTool,
}

impl Tool {
    pub const ALL: [Self; 2] = [Self::NpuSmi, Self::HccnTool];

    /// Where the driver's installer puts it. ascend-fd knows it only by the first of these.
    pub fn paths(self) -> &'static [&'static str] {
        match self {
            Self::NpuSmi => &["/usr/local/bin/npu-smi", "/usr/local/sbin/npu-smi"],
            Self::HccnTool => &["/usr/local/Ascend/driver/tools/hccn_tool"],
        }
    }
}

/// The arguments that make npu-smi list each chip's card and logical id.
pub const MAPPING: &str = "info -m";
pub const OF_NODE: [&str; 3] = [MAPPING, "info", "info -l"];

/// The arguments of each query about one chip.
pub fn of_chip(tool: Tool, device: &Device, all: &[&Device]) -> Vec<String> {
    match (tool, device.card, device.logical) {
        (Tool::NpuSmi, Some(position), _) => {
            let (card, chip) = (position.card.0, position.chip);
            // If ascend-fd finds a chip's `board` without its `usages`, it reports lost memory.
            let mut queries: Vec<_> = ["health", "usages", "board", "ecc", "hccs"]
                .map(|topic| format!("info -i {card} -c {chip} -t {topic}"))
                .into();
            if chip == 0 {
                queries.push(format!("info -i {card} -t board"));
            }
            queries
        }
        (Tool::HccnTool, Some(_), _) => {
            let mut topics =
                vec!["-link", "-link_stat", "-net_health", "-optical", "-fec", "-speed", "-stat"];
            // ascend-fd reports each chip without an address, also on a node that needs none.
            let address =
                all.iter().find_map(|device| device.port.address.or(device.port.configured));
            topics.extend(address.map(|ip| if ip.is_ipv4() { "-ip" } else { "-ip -inet6" }));
            topics.iter().map(|topic| format!("-i {} {topic} -g", device.physical.0)).collect()
        }
        // A chip with no card goes by its logical id, and its tools take other arguments.
        (Tool::NpuSmi, None, Some(id)) => ["health", "usages", "board", "ecc"]
            .map(|topic| format!("info -t {topic} -i {}", id.0))
            .into(),
        (Tool::HccnTool, None, Some(id)) => {
            ["-dev_info", "-ub_connect"].map(|topic| format!("-g {topic} -i {}", id.0)).into()
        }
        (_, None, None) => Vec::new(),
    }
}
