//! One extended resource, and the handles that every call about it needs.

use npu_agent_engine::{EngineHandle, NodeReader};

use super::inject::Injector;

#[derive(Clone)]
pub struct Resource {
    /// Such as `huawei.com/Ascend910`.
    pub name: String,
    pub engine: EngineHandle,
    pub reader: NodeReader,
    pub injector: Injector,
}
