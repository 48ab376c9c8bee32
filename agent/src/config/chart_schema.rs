//! Generates the part of the chart's `values.schema.json` that checks each setting's value.
//!
//! The schema accepts every spelling that the agent does. `tests/cluster/chart_schema.rs` compares
//! the two through Helm.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use npu_agent_model::{
    Check, ContainerRecovery, EvictPods, Labels, Level, MetricGroup, Rates, ResetWhenBusy, SlotSet,
    Taint,
};
use npu_agent_probe::BackendChoice;
use serde_json::{Value as Json, json};
use strum::VariantArray;

use super::settings::Overrides;
use super::values::{
    EvictLimit, Inject, LogFormat, LogLevel, LongTime, RuntimeSockets, ShareCount,
};

const FILE: &str = "deploy/helm/npu-agent/values.schema.json";
const FIRST_LINE: &str = "    \"settingValues\": {\"properties\": {\n";
const LAST_LINE: &str = "\n    }},\n";

const LABEL_NAME: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
const DOMAIN_PART: &str = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?";
/// As `humantime` spells it. No pattern can check its range.
const TIME: &str = "([0-9][0-9. ]*(nanos|nsec|ns|usec|us|µs|millis|msec|ms|seconds?|secs?|s|\
                    minutes?|mins?|m|hours?|hrs?|h|days?|d) *)+";

/// The JSON Schema of a setting of this type, when it has a value.
pub trait Schema {
    fn schema() -> Json;
}

fn text_matching(pattern: &str) -> Json {
    json!({"type": "string", "pattern": format!("^ *({pattern}) *$")})
}

/// JSON Schema's patterns have no flag for this.
fn any_case(names: &[&str]) -> String {
    let both = |letter: char| match (letter.to_ascii_uppercase(), letter.to_ascii_lowercase()) {
        (upper, lower) if upper == lower => letter.to_string(),
        (upper, lower) => format!("[{upper}{lower}]"),
    };
    let names: Vec<String> = names.iter().map(|name| name.chars().map(both).collect()).collect();
    format!("({})", names.join("|"))
}

/// The `enum` accepts nothing more than the pattern, and makes Helm's error list the choices.
fn choice(names: &[&str]) -> Json {
    json!({"anyOf": [{"enum": names}, text_matching(&any_case(names))]})
}

fn variant<T: Copy + VariantArray + Into<&'static str>>() -> Json {
    choice(&Vec::from_iter(T::VARIANTS.iter().map(|&variant| variant.into())))
}

/// `digits` matches the same numbers, for one that is in quotes.
fn number(lowest: u32, highest: u32, digits: &str) -> Json {
    let range = json!({"type": "integer", "minimum": lowest, "maximum": highest});
    json!({"anyOf": [range, text_matching(&format!("[+]?0*({digits})"))]})
}

/// Joins alternatives into one list, since Helm's error has a level for each list.
fn any_of<const N: usize>(schemas: [Json; N]) -> Json {
    let alternatives = schemas.into_iter().flat_map(|schema| match schema["anyOf"].as_array() {
        Some(inner) => inner.clone(),
        None => vec![schema],
    });
    json!({"anyOf": Vec::from_iter(alternatives)})
}

/// A key with no value is as good as absent.
fn optional(schema: Json) -> Json {
    json!({"if": {"type": "null"}, "else": schema})
}

fn map_of<const N: usize>(keys: [(&str, Json); N]) -> Json {
    let properties = Json::from_iter(keys.map(|(key, schema)| (key, optional(schema))));
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

fn list_or_one(item: Json) -> Json {
    json!({"if": {"type": "array"}, "then": {"items": item}, "else": item})
}

/// A map, or the pairs as text.
fn pairs(pair: &str, keys: Json, values: Json) -> Json {
    let text = text_matching(&format!("({pair})? *(, *({pair})? *)*"));
    let map = json!({"propertyNames": keys, "additionalProperties": values});
    json!({"if": {"type": "object"}, "then": map, "else": list_or_one(text)})
}

fn label_key() -> String {
    format!("({DOMAIN_PART}([.]{DOMAIN_PART})*/)?{LABEL_NAME}")
}

fn label() -> String {
    format!("{} *(= *({LABEL_NAME})?)?", label_key())
}

macro_rules! schemas {
    ($($type:ty => $schema:expr,)*) => {
        $(impl Schema for $type {
            fn schema() -> Json {
                $schema
            }
        })*
    };
}

schemas! {
    bool => json!({"$ref": "#/definitions/switch"}),
    Duration => text_matching(TIME),
    String => json!({"type": ["string", "number", "boolean"]}),
    PathBuf => json!({"type": ["string", "number", "boolean"], "minLength": 1}),
    SocketAddr => text_matching(r"([0-9]{1,3}([.][0-9]{1,3}){3}|\[[0-9A-Fa-f:.%]+\]):[0-9]{1,5}"),
    BackendChoice => choice(&["auto", "ascend", "pci", "mock"]),
    Inject => variant::<Inject>(),
    LogFormat => variant::<LogFormat>(),
    LogLevel => variant::<LogLevel>(),
    ShareCount => number(1, 100, "[1-9][0-9]?|100"),
    EvictLimit => ShareCount::schema(),
    SlotSet => text_matching(&format!("{DOMAIN_PART}/{DOMAIN_PART}")),
    LongTime => Duration::schema(),
    EvictPods => any_of([bool::schema(), choice(&["dry-run"])]),
    ResetWhenBusy => variant::<ResetWhenBusy>(),
    ContainerRecovery => variant::<ContainerRecovery>(),
    RuntimeSockets => {
        let entry = format!("({}|(unix://)?/[^,]*)?", any_case(&["auto"]));
        list_or_one(text_matching(&format!("{entry} *(, *{entry} *)*")))
    },
    Taint => {
        let effect = any_case(&["NoSchedule", "PreferNoSchedule", "NoExecute"]);
        text_matching(&format!("{} *: *{effect}", label()))
    },
    Labels => {
        // Helm would turn a number such as 1.10 into 1.1.
        let unquoted = json!({"type": ["integer", "boolean", "null"], "minimum": 0});
        let values = any_of([text_matching(&format!("({LABEL_NAME})?")), unquoted]);
        pairs(&label(), text_matching(&label_key()), values)
    },
    Rates => {
        let groups = MetricGroup::named().map(|(name, _)| name);
        let rate = format!("{}|{TIME}", any_case(&["on", "off", "true", "false", "yes", "no"]));
        let values = any_of([json!({"type": "boolean"}), text_matching(&rate)]);
        pairs(&format!("{} *= *({rate})", any_case(&groups)), choice(&groups), values)
    },
}

impl<T: Schema> Schema for Option<T> {
    fn schema() -> Json {
        any_of([T::schema(), json!({"const": ""})])
    }
}

fn policy() -> Json {
    let levels = Level::named().map(|(name, _)| name);
    // Helm turns a code such as 0x80E01801 into ten decimal digits unless it is in quotes.
    let code = text_matching("(0[xX])?0*[0-9A-Fa-f]{1,9}");
    let level = choice(&levels[..Level::ManuallySeparate as usize]);
    let free_hours = number(1, 240, "[1-9][0-9]?|1[0-9]{2}|2[0-3][0-9]|240");
    let repeat_offenders = map_of([
        ("enabled", bool::schema()),
        ("fault-window-hours", number(1, 720, "[1-9][0-9]?|[1-6][0-9]{2}|7[01][0-9]|720")),
        ("fault-threshold", number(1, 50, "[1-9]|[1-4][0-9]|50")),
        ("fault-free-hours", any_of([free_hours, json!({"enum": [-1, "-1"]})])),
    ]);
    map_of([
        ("levels", json!({"type": "object", "propertyNames": code, "additionalProperties": level})),
        ("repeat-offenders", repeat_offenders),
        ("hang-detection", bool::schema()),
        ("degradation", degradation()),
        ("withhold", list_or_one(variant::<Check>())),
    ])
}

fn degradation() -> Json {
    let enabled = || ("enabled", bool::schema());
    let up_to_100 = || number(1, 100, "[1-9][0-9]?|100");
    let up_to_999 = || number(1, 999, "[1-9][0-9]{0,2}");
    let errors = || number(0, 999_999, "[0-9]{1,6}");
    // No pattern is given for the range of a decimal in quotes. The agent checks that.
    let decimal = |lowest: i32| {
        let range = json!({"type": "number", "minimum": lowest, "maximum": 40});
        any_of([range, text_matching("[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?")])
    };
    let throttled = map_of([
        enabled(),
        ("after", Duration::schema()),
        ("clock-percent", up_to_100()),
        ("load-percent", up_to_100()),
        ("hot-celsius", up_to_999()),
        ("idle-hold", Duration::schema()),
    ]);
    let memory_wear = map_of([
        enabled(),
        ("retired-pages", up_to_999()),
        ("replace-pages", up_to_999()),
        ("replace-banks", up_to_999()),
        ("replace-rows", up_to_999()),
    ]);
    let link_degraded = map_of([
        enabled(),
        ("hccs-lanes", up_to_100()),
        ("hccs-errors", errors()),
        ("fec-errors", errors()),
        ("readings", up_to_100()),
        ("window", Duration::schema()),
    ]);
    let link_flapping = map_of([
        enabled(),
        ("drops", number(2, 100, "[2-9]|[1-9][0-9]|100")),
        ("window", Duration::schema()),
    ]);
    let pcie_degraded = map_of([
        enabled(),
        ("errors", errors()),
        ("readings", up_to_100()),
        ("window", Duration::schema()),
    ]);
    let optics = map_of([
        enabled(),
        ("min-dbm", decimal(-40)),
        ("max-dbm", decimal(-40)),
        ("min-snr-db", decimal(1)),
        ("max-spread-db", decimal(1)),
    ]);
    map_of([
        ("throttled", throttled),
        ("memory-wear", memory_wear),
        ("link-degraded", link_degraded),
        ("link-flapping", link_flapping),
        ("pcie-degraded", pcie_degraded),
        ("optics", optics),
    ])
}

fn pci() -> Json {
    let text = || json!({"type": "string", "minLength": 1});
    let id = || json!({"$ref": "#/definitions/pciId"});
    let mut rule = map_of([
        ("resource", text_matching(&label_key())),
        ("vendor", id()),
        ("device", id()),
        ("subsystem-vendor", id()),
        ("subsystem-device", id()),
        ("driver", text()),
        ("labels", json!({"$ref": "#/definitions/strings"})),
        ("nodes", list_or_one(text())),
        ("shared-nodes", list_or_one(text())),
        ("mounts", list_or_one(text())),
    ]);
    rule["required"] = json!(["resource", "vendor", "device"]);
    list_or_one(rule)
}

#[test]
fn the_charts_schema_is_current() {
    let mut settings = Overrides::schemas();
    settings.extend([("pci".to_owned(), pci()), ("policy".to_owned(), policy())]);
    let lines: Vec<_> = settings
        .into_iter()
        .map(|(name, schema)| format!("      \"{name}\": {}", optional(schema)))
        .collect();
    npu_agent_reference::assert_between(FILE, FIRST_LINE, LAST_LINE, &lines.join(",\n"));
}
