//! The vendor's series for vNPUs, which have labels of their own.

use npu_hal::PartitionUse;

use super::page::Page;
use npu_agent_model::ChipView;
use npu_agent_model::Fresh;

pub type Measure = fn(&PartitionUse) -> Option<f64>;

/// A vNPU has series while it is held, and one set however many containers share its claim.
pub fn series(
    page: &mut Page,
    (name, help, measure): (&'static str, &'static str, Measure),
    chip: &ChipView,
    fresh: &Fresh,
) {
    let id = chip.device.physical.to_string();
    for view in chip.partitions.iter().filter(|it| !it.holders.is_empty()) {
        let partition = &view.partition;
        let Some(value) = fresh.partition(partition.number).and_then(measure) else { continue };
        let (cores, number) =
            (format!("{}.00", partition.template.cores), partition.number.to_string());
        let [container, namespace, pod] = super::vendor::names(&view.holders);
        let labels = [
            ("aicore_count", &*cores),
            ("container_name", container),
            ("id", &id),
            ("is_virtual", "true"),
            ("model_name", &chip.device.identity.model),
            ("namespace", namespace),
            ("pod_name", pod),
            ("v_dev_id", &number),
        ];
        page.gauge(name, help, &labels, value);
    }
}
