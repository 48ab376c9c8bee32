//! The roles that the binary can run in.

/// Chosen by the name that the binary was started under.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Agent,
    /// In place of the vendor's `device-plugin`, in the vendor's pod.
    DevicePlugin,
    /// In place of the vendor's `npu-exporter`, in the vendor's pod.
    Exporter,
}
