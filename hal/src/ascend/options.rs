//! The options that an operator can set for the Ascend backend.

/// The products that mixed insert supports, each with the name that its chips get.
const PRODUCTS: [(&str, &str); 3] = [
    ("Atlas 300I Pro", "Ascend310P-IPro"),
    ("Atlas 300V", "Ascend310P-V"),
    ("Atlas 300V Pro", "Ascend310P-VPro"),
];

/// What [`Ascend::with`](super::Ascend::with) takes.
/// Only [`Backend::prepare`](crate::Backend::prepare) changes the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Name each 310P, and its resource, after its card's product.
    pub mixed_insert: bool,
    /// Let several containers open one chip. The backend never switches sharing off again.
    pub shared: bool,
    /// Whether the dies of an A3 card may go to different containers. `None` leaves that as it is.
    pub single_die: Option<bool>,
}

pub fn product_kind(product: &str) -> Option<&'static str> {
    PRODUCTS.iter().find(|(name, _)| *name == product).map(|(_, kind)| *kind)
}
