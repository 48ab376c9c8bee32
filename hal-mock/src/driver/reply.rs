//! The result type of every simulated driver call.

use std::ffi::c_int;

/// The error is the status code that the DCMI function returns.
pub type Reply<T = ()> = Result<T, c_int>;
