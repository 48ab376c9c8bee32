//! Starts the workers that take no commands.

use std::io;
use std::sync::Arc;

use npu_hal::Slot;

use super::{controller, events, health, links, processes, readings};
use crate::child::context::WorkerContext;

type Worker = fn(&WorkerContext, Slot);

pub fn start(context: &Arc<WorkerContext>) -> io::Result<()> {
    context.spawn("events".to_owned(), events::run)?;
    context.spawn("reports".to_owned(), |context| {
        context.reporter.send_batches(context.intervals.report_batch)
    })?;
    let mut workers: Vec<(&str, Worker)> = vec![
        ("health", health::run),
        ("readings", readings::run),
        ("processes", processes::run),
        ("links", links::run),
    ];
    if context.backend.health_needs_controller() {
        workers.push(("controller", controller::run));
    }
    for (name, worker) in workers {
        for &slot in &context.listing.slots {
            context.spawn(format!("{name}-{}", slot.0), move |context| worker(context, slot))?;
        }
    }
    Ok(())
}
