//! Shortens text by bytes. Unlike [`npu_agent_model::excerpt`], it adds no ellipsis.

/// Kubernetes' limit for the value of a device's attribute.
const MAX_BYTES: usize = 64;

/// For an attribute, or for untrusted text in a message.
pub fn truncated(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_BYTES)]
}
