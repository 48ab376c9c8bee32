use crate::FaultCode;

/// A fault that any backend may report, for hardware whose driver has no codes of its own.
///
/// Each of these faults keeps new work off a device. None of them proves that running work has
/// failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommonFault {
    NoDriver = 1,
    NoDeviceNode = 2,
    SilentOnBus = 3,
    FatalBusError = 4,
}

impl CommonFault {
    const ALL: [Self; 4] =
        [Self::NoDriver, Self::NoDeviceNode, Self::SilentOnBus, Self::FatalBusError];

    /// The code is wider than 32 bits, so that it cannot collide with a driver's code.
    pub fn code(self) -> FaultCode {
        FaultCode(0xF_0000_0000 + self as u64)
    }

    pub fn of(code: FaultCode) -> Option<Self> {
        Self::ALL.into_iter().find(|fault| fault.code() == code)
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::NoDriver => "its kernel driver is not bound",
            Self::NoDeviceNode => "a device node is missing, or has just changed",
            Self::SilentOnBus => "it does not answer on the bus",
            Self::FatalBusError => "it has logged a fatal PCIe error since the kernel found it",
        }
    }

    /// Whether healthy hardware can show this fault too, as when its driver is reloaded or a job
    /// resets it.
    pub fn is_routine(self) -> bool {
        self != Self::FatalBusError
    }
}
