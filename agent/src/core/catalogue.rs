//! The built-in table of fault codes.

use std::collections::BTreeMap;

use npu_hal::FaultCode;

use super::Level;

/// The chip has finished booting. It arrives as a fault, and is none.
pub const BOOT_FINISHED: FaultCode = FaultCode(0x8C2F_A009);

pub struct Catalogue(BTreeMap<FaultCode, (Level, Option<&'static str>)>);

impl Catalogue {
    pub fn built_in() -> Self {
        let row = |line: &'static str| {
            let mut fields = line.split('\t');
            let (code, level) = (fields.next()?.parse().ok()?, fields.next()?);
            let (_, level) = Level::NAMES.into_iter().find(|(name, _)| *name == level)?;
            Some((code, (level, fields.next())))
        };
        Self(include_str!("fault_codes.tsv").lines().filter_map(row).collect())
    }

    pub fn level(&self, code: FaultCode) -> Option<Level> {
        self.0.get(&code).map(|(level, _)| *level)
    }

    pub fn meaning(&self, code: FaultCode) -> Option<&'static str> {
        self.0.get(&code)?.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_of_the_table_loads() {
        let catalogue = Catalogue::built_in();
        assert_eq!(catalogue.0.len(), 802);
        assert_eq!(catalogue.level(FaultCode(0x80E0_1801)), Some(Level::RestartBusiness));
        assert_eq!(catalogue.level(FaultCode(0x1_1000_1024)), Some(Level::PreSeparate));
        assert_eq!(catalogue.meaning(FaultCode(0x80E0_020B)), Some("HBM critically hot"));
        assert_eq!(catalogue.meaning(FaultCode(0x41AE_4E01)), None);
    }
}
