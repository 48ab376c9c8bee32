//! The `/metrics` page.

mod catalogue;
mod own;
mod page;
mod vendor;

use crate::views::Views;

pub fn render(views: &Views) -> prometheus::Result<String> {
    let mut page = page::Page::default();
    let (snapshot, readings, now) =
        (views.current(), views.readings.borrow(), views.clock.now().at);
    vendor::node(&mut page, &snapshot, &views.timing.rates);
    own::node(&mut page, &snapshot, views);
    for chip in &snapshot.chips {
        let fresh = readings.fresh(&chip.device.id, &views.timing, now);
        vendor::chip(&mut page, chip, &fresh, &views.timing.rates);
        own::chip(&mut page, chip, readings.of(&chip.device.id), &fresh, now);
    }
    page.encode()
}
