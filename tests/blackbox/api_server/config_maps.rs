//! ConfigMaps. A replacement must name the current version. Watches show the edits of a test, and
//! not the agent's own writes.

use axum::http::{Method, StatusCode};
use serde_json::{Value, json};

use super::{ApiServer, failure};

fn next_version(map: Option<&Value>) -> Value {
    let version = map.and_then(|map| map["metadata"]["resourceVersion"].as_str());
    json!((version.map_or(0, |version| version.parse::<u64>().unwrap()) + 1).to_string())
}

impl ApiServer {
    /// Creates the ConfigMap if need be, and sets one key.
    pub fn edit_config_map(&self, name: &str, key: &str, value: &str) {
        let maps = &mut self.objects().config_maps;
        let map = maps.entry(name.to_owned()).or_insert(json!({"metadata": {"name": name}}));
        map["metadata"]["resourceVersion"] = next_version(Some(map));
        map["data"][key] = json!(value);
        let event = json!({"type": "MODIFIED", "object": map});
        self.config_map_events.send_modify(|events| events.log.push(event));
    }

    /// Waits for edits of this ConfigMap, and ends with a bookmark for the next watch.
    pub(super) async fn config_map_news(&self, name: &str, seen: usize) -> String {
        let is_selected = |event: &&Value| event["object"]["metadata"]["name"] == name;
        let mut events = self.config_map_events.subscribe();
        let news =
            events.wait_for(|events| events.after(seen).iter().any(|event| is_selected(&event)));
        let events = news.await.unwrap();
        let metadata = json!({"resourceVersion": events.log.len().to_string()});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        let bookmark = json!({"type": "BOOKMARK", "object": object});
        let selected = events.after(seen).iter().filter(is_selected);
        selected.chain([&bookmark]).map(|event| format!("{event}\n")).collect()
    }

    pub(super) fn config_map(&self, name: &str) -> (StatusCode, String) {
        match self.objects().config_maps.get(name) {
            Some(map) => (StatusCode::OK, map.to_string()),
            None => failure(StatusCode::NOT_FOUND, "NotFound"),
        }
    }

    pub(super) fn write_config_map(&self, method: &Method, body: &Value) -> (StatusCode, String) {
        let name = body["metadata"]["name"].as_str().unwrap();
        let maps = &mut self.objects().config_maps;
        let version = |map: &Value| map["metadata"]["resourceVersion"].clone();
        match maps.get(name) {
            None if method == Method::PUT => failure(StatusCode::NOT_FOUND, "NotFound"),
            Some(stored) if method == Method::POST || version(stored) != version(body) => {
                failure(StatusCode::CONFLICT, "Conflict")
            }
            stored => {
                let mut map = body.clone();
                map["metadata"]["resourceVersion"] = next_version(stored);
                maps.insert(name.to_owned(), map.clone());
                (StatusCode::OK, map.to_string())
            }
        }
    }
}
