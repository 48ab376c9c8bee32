//! What the command line can ask of a running agent. The reply is a `Result<_, String>` in JSON.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    Status,
    Facts,
    History(npu_agent_history::Query),
    Pause,
    Resume,
    Explain { code: npu_agent_engine::policy::explain::Query },
    Report { chip: String },
    Act { chip: String, action: npu_agent_model::Action },
}
