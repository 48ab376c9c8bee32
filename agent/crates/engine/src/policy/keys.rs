//! The keys of the settings file's `policy` section.
//!
//! A row is `"key" = "default";`, and its doc comment is its meaning in
//! `docs/reference/settings.md`. The defaults themselves are those of `Policy`, and a test compares
//! the two. The readers take each map's keys by position, so their order matters.

macro_rules! keys {
    ($($map:ident in $path:literal {
        $($(#[doc = $meaning:literal])+ $key:literal = $default:literal;)*
    })*) => {
        $(pub const $map: [&str; [$($key),*].len()] = [$($key),*];)*

        #[cfg(test)]
        const ROWS: &[tests::Row] = &[$($(
            tests::Row { path: $path, key: $key, default: $default, meaning: &[$($meaning),+] },
        )*)*];
    };
}

keys! {
    POLICY in "" {
        /// A map from fault codes to [levels](faults.md#levels), such as `80E01801: SeparateNPU`.
        /// Each entry replaces that code's level. `ManuallySeparateNPU` is not allowed, since only
        /// a rule gives it.
        "levels" = "";
        /// A map with the keys below, for the [rule](policy.md#rules) that separates a chip whose
        /// fault keeps coming back.
        "repeat-offenders" = "";
        /// Whether the agent looks for [jobs that make no progress](policy.md#hang-detection).
        "hang-detection" = "false";
        /// A map with the keys below, for the thresholds of [degradation](degradation.md).
        "degradation" = "";
        /// A list of the [reasons](reasons.md#reasons-that-policy-can-make-withhold) that should
        /// withhold a chip, where by default they are only reported.
        "withhold" = "";
    }

    REPEAT_OFFENDERS in "repeat-offenders" {
        /// Whether the rule applies. With `volcano` it is off unless you set this, since ClusterD
        /// applies it.
        "enabled" = "true";
        /// The hours within which faults are counted. From 1 to 720.
        "fault-window-hours" = "24";
        /// How many faults within the window separate the chip. From 1 to 50.
        "fault-threshold" = "3";
        /// The hours after which the separation ends. From 1 to 240, or -1 for never.
        "fault-free-hours" = "48";
    }

    THROTTLED in "degradation.throttled" {
        /// Whether the agent looks for the reason [`throttled`](reasons.md#throttled).
        "enabled" = "true";
        /// How long the clock must be low under load.
        "after" = "1m";
        /// The clock is low when it is under this percentage of the rated one. From 1 to 100.
        "clock-percent" = "100";
        /// The least AI Core load that counts as work, also for `pcie-degraded`. From 1 to 100.
        "load-percent" = "1";
        /// From this temperature, heat is named as the cause whatever the driver says. From 1 to
        /// 999.
        "hot-celsius" = "105";
        /// How long the reason stays on a chip that has gone idle.
        "idle-hold" = "30m";
    }

    MEMORY_WEAR in "degradation.memory-wear" {
        /// Whether the agent looks for the reason [`memory-wear`](reasons.md#memory-wear).
        "enabled" = "true";
        /// The memory is worn from this many retired pages. From 1 to 999.
        "retired-pages" = "16";
        /// The memory is worn out from this many retired pages. From 1 to 999.
        "replace-pages" = "64";
        /// The memory is worn out if this many banks of one stack and channel have multi-bit
        /// errors. From 1 to 999.
        "replace-banks" = "4";
        /// The memory is worn out if one bank has multi-bit errors at this many addresses. From 1
        /// to 999.
        "replace-rows" = "17";
    }

    LINK_DEGRADED in "degradation.link-degraded" {
        /// Whether the agent looks for the reason [`link-degraded`](reasons.md#link-degraded).
        "enabled" = "true";
        /// The lanes of a normal HCCS link between chips. From 1 to 100.
        "hccs-lanes" = "4";
        /// A reading is bad if one HCCS link's CRC errors or retries grew by more than this. From 0
        /// to 999999.
        "hccs-errors" = "100";
        /// A reading is bad if a network port's uncorrectable codewords grew by more than this.
        /// From 0 to 999999.
        "fec-errors" = "10";
        /// How many bad readings of one counter within `window` begin the reason. From 1 to 100.
        "readings" = "3";
        /// The time within which bad readings are counted.
        "window" = "11m";
    }

    LINK_FLAPPING in "degradation.link-flapping" {
        /// Whether the agent looks for the reason [`link-flapping`](reasons.md#link-flapping).
        "enabled" = "true";
        /// How many drops of a link within `window` begin the reason. From 2 to 100.
        "drops" = "5";
        /// The time within which drops are counted.
        "window" = "15m";
    }

    PCIE_DEGRADED in "degradation.pcie-degraded" {
        /// Whether the agent looks for the reason [`pcie-degraded`](reasons.md#pcie-degraded).
        "enabled" = "true";
        /// A reading is bad if one of the link's error counters grew by more than this. From 0 to
        /// 999999.
        "errors" = "100";
        /// How many bad readings of one counter within `window` begin the reason. From 1 to 100.
        "readings" = "3";
        /// The time within which bad readings are counted.
        "window" = "11m";
    }

    OPTICS in "degradation.optics" {
        /// Whether the agent looks for the reason [`optics`](reasons.md#optics).
        "enabled" = "true";
        /// The least light that a lane may send or receive, from -40 to 40. If it is not set, the
        /// module's own warning limit applies, or else -10.
        "min-dbm" = "";
        /// The most light that a lane may send or receive, from -40 to 40. If it is not set, the
        /// module's own warning limit applies, or else 7.
        "max-dbm" = "";
        /// The least ratio of signal to noise. From 1 to 40.
        "min-snr-db" = "18";
        /// The greatest difference between the strongest and the weakest lane. From 1 to 40.
        "max-spread-db" = "3";
    }
}

#[cfg(test)]
mod tests {
    use npu_agent_document::Warnings;
    use npu_agent_model::{Degradation, Policy};
    use npu_agent_reference::{assert_current, one_line, table};

    use super::ROWS;
    use crate::policy::PolicyOverrides;

    pub struct Row {
        pub path: &'static str,
        pub key: &'static str,
        pub default: &'static str,
        pub meaning: &'static [&'static str],
    }

    impl Row {
        /// The keys that lead to the value, below `policy`.
        fn steps(&self) -> Vec<&str> {
            self.path.split_terminator('.').chain([self.key]).collect()
        }

        fn cells(&self) -> [String; 3] {
            let default = match self.default {
                "" => "Not set".to_owned(),
                value => format!("`{value}`"),
            };
            [format!("`{}`", self.steps().join(".")), default, one_line(self.meaning)]
        }
    }

    #[test]
    fn the_reference_of_the_policy_keys_is_current() {
        for kind in Degradation::KINDS {
            let path = format!("degradation.{kind}");
            assert!(ROWS.iter().any(|row| row.path == path), "{path} has no keys");
        }
        let text = table(["Key", "Default", "Meaning"], ROWS.iter().map(Row::cells));
        assert_current("settings.md", "policy keys", &text);
    }

    #[test]
    fn setting_a_key_to_its_documented_default_changes_nothing() {
        for row in ROWS.iter().filter(|row| !row.default.is_empty()) {
            let nest = |value: String, key: &str| format!("{{{key}: {value}}}");
            let section = row.steps().into_iter().rfold(row.default.to_owned(), nest);
            let file = format!("policy: {section}\n");
            let mut policy = Policy::default();
            PolicyOverrides::parse(&file, &mut Warnings::default()).unwrap().apply(&mut policy);
            assert!(policy == Policy::default(), "{section} is not the default");
        }
    }
}
