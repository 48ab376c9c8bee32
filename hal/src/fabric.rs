use serde::{Deserialize, Serialize};

/// How a chip is joined to the fabric of a super pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Fabric {
    /// Its traffic passes through switches in the server, which report faults of their own.
    pub switched: bool,
    /// The addresses of each of its endpoints, in hexadecimal. Absent until they have been read,
    /// and on a chip that has no such thing.
    pub endpoints: Option<Vec<Vec<String>>>,
}
