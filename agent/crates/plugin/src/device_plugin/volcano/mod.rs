//! Gives a pod what Volcano chose for it, whichever ids kubelet chose.

mod allocator;
mod chips;
mod leases;

pub use allocator::VolcanoAllocator;
