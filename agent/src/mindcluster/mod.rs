//! The formats of Huawei's MindCluster. The core knows none of them.

mod fields;
pub mod policy_documents;
