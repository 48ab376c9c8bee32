//! Settings of the C library's allocator.

/// Makes all threads allocate from one heap. Call it before any thread is started.
///
/// glibc would give each thread a heap of its own, which keeps the most that was ever used in it.
/// File work runs on whichever thread is free, so over time each heap would grow to the size of the
/// largest job, such as rewriting a chip's history. A probe starts from the same `main`, so this
/// holds for the driver's library too.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "nix does not wrap mallopt")]
    // SAFETY: the call takes two integers, and no other thread is using the allocator yet.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}
