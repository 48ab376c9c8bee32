//! The HTTP status codes that the agent tells apart in the API server's answers.

pub const UNAUTHORIZED: u16 = 401;
pub const FORBIDDEN: u16 = 403;
pub const NOT_FOUND: u16 = 404;
pub const REQUEST_TIMEOUT: u16 = 408;
pub const CONFLICT: u16 = 409;
pub const GONE: u16 = 410;
pub const TOO_MANY_REQUESTS: u16 = 429;
pub const FIRST_SERVER_ERROR: u16 = 500;
